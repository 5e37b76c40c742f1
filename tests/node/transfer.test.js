// One HTTP request of a download, in Node.

import assert from "node:assert/strict";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { setFlagsFromString } from "node:v8";
import { runInNewContext } from "node:vm";
import { Transfer } from "../../dist/worker/delivery/transfer.js";
import { serve } from "../../scripts/lib/server.js";

test("a body is whole, though garbage is collected before it is read", async (t) => {
  setFlagsFromString("--expose-gc");
  const collect = runInNewContext("gc");
  const server = await serve({ intercept: (_, response) => !!response.end("weights") });
  t.after(server.close);
  const transfer = await Transfer.open(`${server.origin}/model.gguf`, []);
  for (let round = 0; round < 3; round++) {
    await sleep(10);
    collect();
  }
  let text = "";
  for await (const block of transfer.blocks()) text += Buffer.from(block);
  assert.equal(text, "weights");
});
