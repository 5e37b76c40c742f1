// A stand-in for the Hugging Face hub, on loopback.

import { createHash } from "node:crypto";
import { createServer } from "node:http";
import { listen } from "./programs.js";

const digest = (kind, ...parts) =>
  parts.reduce((hash, part) => hash.update(part), createHash(kind)).digest("hex");

/**
 * Serves `files` as owner/repo. As the hub does, it redirects a file's address within itself, and then to another origin.
 * The result's `files` may be changed, which makes a new commit. It also takes a `status` for every answer, a `fileStatus`
 * for those about files, a `token` that it requires, and `alter`, which changes the bytes that it sends.
 */
export async function startHub(t, files) {
  const hub = { files, downloads: [], tokensElsewhere: [], alter: (bytes) => bytes };
  const fileAt = (url) => decodeURIComponent(url.split("/files/")[1]);
  const elsewhere = await listen(
    t,
    createServer(({ url, headers }, response) => {
      hub.downloads.push(fileAt(url));
      if (headers.authorization) hub.tokensElsewhere.push(headers.authorization);
      response.end(hub.alter(Buffer.from(hub.files[fileAt(url)])));
    }),
  );
  const describe = ([rfilename, bytes]) => ({
    rfilename,
    size: bytes.length,
    blobId: digest("sha1", `blob ${bytes.length}\0`, bytes),
    ...(/\.(gguf|safetensors)$/.test(rfilename) && {
      lfs: { sha256: digest("sha256", bytes), size: bytes.length },
    }),
  });
  hub.origin = await listen(
    t,
    createServer(({ url, headers }, response) => {
      const redirect = (location) => response.writeHead(307, { location }).end();
      const status = hub.status ?? (url.includes("/resolve/") ? hub.fileStatus : undefined);
      if (status) return response.writeHead(status, { "Retry-After": 100 }).end();
      if (hub.token && headers.authorization !== `Bearer ${hub.token}`) return response.writeHead(401).end();
      if (url.includes("/resolve/")) return redirect(`/moved/files/${url.split("/").slice(5).join("/")}`);
      if (url.startsWith("/moved/")) return redirect(elsewhere + url);
      const siblings = Object.entries(hub.files).map(describe);
      const sha = digest("sha1", JSON.stringify(siblings));
      response.end(
        JSON.stringify({
          sha,
          siblings: url.endsWith("?blobs=true") ? siblings : siblings.map(({ rfilename }) => ({ rfilename })),
        }),
      );
    }),
  );
  return hub;
}
