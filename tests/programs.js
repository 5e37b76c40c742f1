// Starts third-party servers on loopback, for as long as a test file runs.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { createServer } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";

export async function freePort() {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address();
  await once(server.close(), "close");
  return port;
}

/** Makes an HTTP server listen on loopback until the test ends. Returns its origin. */
export async function listen(t, server) {
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => server.close().closeAllConnections());
  return `http://127.0.0.1:${server.address().port}`;
}

/** Polls `attempt` for up to a minute, and returns its first truthy result. */
export async function eventually(attempt, explain) {
  for (let tries = 0; tries < 600; tries++) {
    const result = await attempt();
    if (result) return result;
    await sleep(100);
  }
  assert.fail(explain());
}

/** `argsFor` gets the port. Resolves once `readyPath` answers. */
export async function startServer(program, argsFor, readyPath) {
  const port = await freePort();
  const child = spawn(program, argsFor(port).map(String), { stdio: ["ignore", "ignore", "pipe"] });
  const origin = `http://127.0.0.1:${port}`;
  const close = () => child.kill("SIGKILL");
  let log = "";
  child.stderr.on("data", (text) => {
    log = `${log}${text}`.slice(-2000);
  });
  process.on("exit", close);
  const isReady = async () => {
    assert.equal(child.exitCode, null, log);
    return (await fetch(origin + readyPath).catch(() => undefined))?.ok;
  };
  await eventually(isReady, () => `${program} did not start: ${log}`);
  return { origin, close };
}
