// Starts `minnow serve` for as long as a test runs.

import assert from "node:assert/strict";
import { once } from "node:events";
import OpenAI from "openai";
import { testFiles } from "../support.js";
import { start } from "./support.js";

export async function serve(t, ...args) {
  const server = start(testFiles.command, ["serve", ...args, "--port", 0, "--threads", 1, "--json"]);
  t.after(() => server.child.kill() && server);
  const [line] = await Promise.race([
    once(server.child.stdout, "data"),
    server.then(({ stderr }) => assert.fail(stderr)),
  ]);
  const { url } = JSON.parse(line);
  return { origin: new URL(url).origin, client: new OpenAI({ baseURL: url, apiKey: "key", maxRetries: 0 }) };
}
