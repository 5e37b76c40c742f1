// The playground's Models and Benchmark views, in Chromium: what is downloaded and when, and offline use.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { deferredGlue } from "../../scripts/lib/late-modules.js";
import { tinyFile } from "../gguf.js";
import { host, MIB } from "./host.js";
import { assertAccessible, lettersGguf, openPlayground, userOf } from "./playground.js";

const LOCAL_NAME = "SmolLM2-360M-Instruct-Q8_0";
/** 6.4 MB, and so several blocks. */
const file = lettersGguf({ hidden: 1 << 14 });

/** Reloads, and returns what the page does by itself: its status, once it has made its first choice. */
async function statusAfterReload(page) {
  await page.reload();
  // The module's last statement awaits that choice.
  await page.evaluate(() => import("/build/main.js").then(() => undefined));
  return page.locator("#status").textContent();
}

test("a link shows its cost first, a cancelled download waits for Resume, and a removed model stays away", async (t) => {
  let stopAt = 3.5 * MIB;
  const { intercept, starts } = host(
    () => ({ file, stopAt }),
    () => ({ file }),
  );
  const { page, origin, press, go, idle, see } = await openPlayground(t, {
    path: "/?model=/host/big.gguf",
    intercept,
  });
  await see("#verdict", /6\.4 MB to download.* from 127\.0\.0\.1/);
  assert.deepEqual(await page.evaluate(() => store.list()), []);
  await assertAccessible(page);

  await press("Download and chat");
  await see("#status", "Downloading: 3.7 MB of 6.4 MB");
  await press("Cancel");
  starts.length = 0;
  assert.equal(await statusAfterReload(page), "No model is loaded");
  await go("Models");
  await see("#stored li", /^bigUnfinished, with 3\.1 MB so far/);
  await assertAccessible(page);
  stopAt = undefined;
  await press("Resume big").then(idle);
  assert.deepEqual(starts, [2 * MIB]);
  assert.match(await statusAfterReload(page), /^big/);
  await idle();

  const tab = await page.context().newPage();
  t.after(() => tab.close());
  await tab.goto(origin);
  await userOf(tab).idle();
  assert.deepEqual(tab.workers(), []);

  await go("Models");
  await press("Remove big");
  await userOf(tab).see("#status", "No model is loaded");
  await see("#usage", "Nothing yet");
  await go("Settings");
  await page.getByLabel("Cache").selectOption("q8_0");
  assert.equal(await page.locator("#status").textContent(), "No model is loaded");
  assert.equal(await statusAfterReload(page), "No model is loaded");
  assert.deepEqual(starts, [2 * MIB]);
});

test("the local model starts by itself only once, and can be chosen again", async (t) => {
  const intercept = (request, response) =>
    request.url === `/models/${LOCAL_NAME}.gguf` && !!response.end(file);
  const { page, press, go, idle, check, see } = await openPlayground(t, { intercept });
  await idle();
  await check("/<b>missing.gguf");
  await see("#verdict .error", "404");
  assert.equal(await page.locator("#verdict strong").textContent(), "<b>missing cannot be used");
  await page.locator("#file").setInputFiles(tinyFile());
  await see("#verdict", "nothing to download");
  await press("Load and chat");
  await see("#status", "model · Ready");

  await go("Models");
  await press(`Remove ${LOCAL_NAME}`);
  await see("#usage", "Nothing yet");
  assert.equal(await statusAfterReload(page), "No model is loaded");
  await page.getByRole("button", { name: "The local model" }).click();
  await press("Download and chat");
  await see("#status", `${LOCAL_NAME} · Ready`);
});

test("on a plain static host it becomes cross-origin isolated, and then chats and benchmarks offline", async (t) => {
  let isDown = false;
  const intercept = (_, response) => isDown && Boolean(response.destroy());
  const opened = await openPlayground(t, { path: "/empty", isolated: false, intercept });
  const { page, origin, press, set, ask, idle, check, shown, see } = opened;
  await page.goto(origin);
  await page.waitForFunction(() => crossOriginIsolated);
  await check("/letters.gguf");
  await press("Download and chat").then(idle);

  isDown = true;
  await page.reload();
  await idle();
  await set({ "Token limit": "3" });
  await ask("Offline");
  assert.deepEqual(
    [await shown(), await page.evaluate(() => crossOriginIsolated)],
    [["Offline", "abc"], true],
  );

  const exported = async () => {
    const download = page.waitForEvent("download");
    await press("Export JSON");
    return JSON.parse(readFileSync(await (await download).path(), "utf8"));
  };
  await set({ Context: "1000" }, "Benchmark");
  await see("#status", "context of 1,000");
  await press("Run");
  await see("#benchmark-status", "Done.");
  const report = await exported();
  const { info, results, warmStartMs, isComplete } = report;
  assert.deepEqual([info.contextLength, isComplete], [1000, true]);
  assert.deepEqual(
    results.map((result) => [result.promptTokens, result.info]),
    [512, 935].map((length) => [length, info]),
  );
  assert.ok(warmStartMs > 0 && results.every((result) => result.decodeTokensPerSecond > 0));
  assert.equal(await page.locator("meter").count(), 4);
  await assertAccessible(page);

  await set({ Context: "" }, "Benchmark");
  await see("#status", "context of 4,096");
  // The tiny model is too quick for a click from outside the page.
  await page.evaluate(() => {
    const status = document.getElementById("benchmark-status");
    const cancel = () => status.textContent.includes("2,048") && document.getElementById("cancel").click();
    new MutationObserver(cancel).observe(status, { childList: true });
  });
  await press("Run");
  await see("#benchmark-status", "Cancelled.");
  const partial = await exported();
  assert.deepEqual(
    [partial.isComplete, partial.info.contextLength, partial.results.map((result) => result.promptTokens)],
    [false, 8192 + 65, [512]],
  );
  await see("#status", "Ready");
});

test("the glue that `npm start` serves before the one-thread module is built can run it", async (t) => {
  const glue = await deferredGlue();
  const intercept = (request, response) =>
    request.url === "/dist/wasm/plain.js" &&
    !!response.writeHead(200, { "Content-Type": "text/javascript" }).end(glue);
  const { page, requests } = await openPlayground(t, { path: "/empty", isolated: false, intercept });
  assert.equal(await page.evaluate(() => ask("/letters.gguf")), "abcdefghabcd");
  assert.ok(requests.includes("GET /dist/wasm/plain.js?built"));
});
