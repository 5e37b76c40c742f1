// Gets a wasm module from the page's bundle, in a worker that was started from the embedded script.

import type { FileRequest, FileResponse } from "../embedded/protocol.js";

export async function fetchEmbedded(path: string): Promise<Response> {
  const { port1, port2 } = new MessageChannel();
  const response = await new Promise<FileResponse>((resolve) => {
    port1.onmessage = ({ data }) => resolve(data);
    postMessage({ type: "embedded-file", path } satisfies FileRequest, [port2]);
  });
  port1.close();
  if ("error" in response) throw new Error(response.error);
  const gzipped = new Blob([Uint8Array.from(atob(response.base64), (byte) => byte.charCodeAt(0))]);
  return new Response(gzipped.stream().pipeThrough(new DecompressionStream("gzip")));
}
