// Reads the Hugging Face hub's endpoint and token from the environment, as `huggingface_hub` does.
//
// crates/native does the same for the command, and wasm cannot read the environment, so this copy stays.
// tests/command/downloads.test.js runs one test against both.

import { node } from "./builtins.js";

export function hubEndpoint(): string | undefined {
  return node().env.HF_ENDPOINT?.replace(/\/+$/, "") || undefined;
}

/** `HF_TOKEN`, or else the token that `hf auth login` saved. */
export function hubToken(): string | undefined {
  const { env } = node();
  if (env.HF_TOKEN?.trim()) return env.HF_TOKEN.trim();
  try {
    const cache = () => env.XDG_CACHE_HOME || `${node().getBuiltinModule("node:os").homedir()}/.cache`;
    const path = env.HF_TOKEN_PATH || `${env.HF_HOME || `${cache()}/huggingface`}/token`;
    return node().getBuiltinModule("node:fs").readFileSync(path, "utf8").trim() || undefined;
  } catch {
    return undefined;
  }
}
