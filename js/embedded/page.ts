// The page's side of a worker that runs from the embedded files. Only the page can import them.

import { messageOf } from "../rpc/errors.js";
import { COPY_ASSETS } from "../rpc/start-failure.js";
import { FILES } from "./files.js";
import type { FileRequest, FileResponse } from "./protocol.js";

export async function readEmbedded(path: string): Promise<string> {
  const importFile = FILES[path];
  if (!importFile) throw new Error(`the bundle has no copy of ${path}; ${COPY_ASSETS}`);
  return (await importFile()).default;
}

/** Answers the worker's requests for files. Listeners that are added later do not see those messages. */
export function serveEmbedded(worker: Worker): Worker {
  worker.addEventListener("message", async (event: MessageEvent<FileRequest | { type: "other" }>) => {
    if (event.data.type !== "embedded-file") return;
    event.stopImmediatePropagation();
    const response: FileResponse = await readEmbedded(event.data.path).then(
      (base64) => ({ base64 }),
      (error: unknown) => ({ error: messageOf(error) }),
    );
    event.ports[0]?.postMessage(response);
  });
  return worker;
}
