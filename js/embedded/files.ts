// The worker's files as JavaScript modules, for bundlers that follow imports but copy no assets.

/**
 * By path in dist: the worker as one script, and each wasm module gzipped and in base64. scripts/lib/embed.js
 * writes the real list, after the files have been built.
 */
export const FILES: Partial<Record<string, () => Promise<{ default: string }>>> = {};
