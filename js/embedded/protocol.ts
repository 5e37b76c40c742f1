// How a worker that was started from the embedded script gets its wasm modules from the page.

/** In the embedded script, this stands for the URL of the package's dist folder. */
export const EMBEDDED_ROOT = "file:///minnow-llm-embedded/";

/** It comes with a port for the response. */
export interface FileRequest {
  type: "embedded-file";
  path: string;
}

export type FileResponse = { base64: string } | { error: string };
