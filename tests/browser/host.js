// A file server that can be told to misbehave.

import { createHash } from "node:crypto";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { testFiles } from "../support.js";

export const MIB = 1 << 20;
export const sha256 = (bytes) => createHash("sha256").update(bytes).digest("hex");

/** A model of 25 MB, and a later version of it that differs near its start and near its end. */
export const model = readFileSync(join(testFiles.models, "MiniLM-Q8_0.gguf"));
export const revised = Buffer.from(model);
for (const at of [2 * MIB, model.length - 1001]) revised[at] ^= 1;

/**
 * Serves every path under /host/. `decide` gets each GET with its index. It returns `true` if it has answered
 * the request itself, or else any of `file`, `cutAt` or `stopAt` (an offset), `ignoresRange`, `hasNoLength`,
 * `hasNoTag` and `onStop`.
 */
export function host(decide = () => ({}), always = () => ({})) {
  const starts = [];
  function intercept(request, response) {
    if (!request.url.startsWith("/host/")) return false;
    const asked = Number(/^bytes=(\d+)-$/.exec(request.headers.range ?? "")?.[1] ?? 0);
    const decision = request.method === "GET" ? decide(starts.push(asked) - 1, request, response) : {};
    if (decision === true) return true;
    const {
      file = model,
      cutAt,
      stopAt,
      ignoresRange,
      hasNoLength,
      hasNoTag,
      onStop,
    } = { ...always(request), ...decision };
    const start = ignoresRange ? 0 : asked;
    response.writeHead(start > 0 ? 206 : 200, {
      ...(!hasNoTag && { ETag: `"${file.length}-${file.at(-1001)}"` }),
      ...(!hasNoLength && { "Content-Length": file.length - start }),
      ...(start > 0 && { "Content-Range": `bytes ${start}-${file.length - 1}/${file.length}` }),
    });
    const body = file.subarray(start, cutAt ?? stopAt);
    if (request.method !== "GET") response.end();
    // The browser drops what it has not read when a connection is cut.
    else if (cutAt) response.write(body, () => setTimeout(() => response.destroy(), 300));
    else if (stopAt) response.write(body, () => onStop?.());
    else response.end(body);
    return true;
  }
  return { intercept, starts };
}

/** Runs in the page. The digest of each stored shard. */
export async function storedDigests() {
  const digests = [];
  for (const folder of await storedModels()) {
    for await (const [name, handle] of folder.entries()) {
      const digest = await crypto.subtle.digest("SHA-256", await (await handle.getFile()).arrayBuffer());
      if (name !== "entry.json") digests.push(new Uint8Array(digest).toHex());
    }
  }
  return digests.sort();
}
