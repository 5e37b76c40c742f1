// Browsers that lack, or refuse, what Chromium has.

import assert from "node:assert/strict";
import { test } from "node:test";
import { tinyGguf } from "../gguf.js";
import { openPage } from "./support.js";

/** Returns the model's `info` after it has generated a reply. */
async function infoWith(t, inWorker, { options, hidden, withGpu } = {}) {
  const file = tinyGguf({ hidden });
  const intercept = (request, response) => request.url === "/tiny.gguf" && !!response.end(file);
  const { page } = await openPage(t, { inWorker: `(${inWorker})()`, intercept, withGpu });
  return page.evaluate(async (options) => {
    const { fits } = await inspect("/tiny.gguf", options);
    const model = await load("/tiny.gguf", { threads: 2, ...options });
    await model.generate("Hi", { maxTokens: 2 });
    return { ...model.info, fits, stored: (await store.list()).length };
  }, options);
}

test("it loads with no storage.estimate, as in Safari 16", async (t) => {
  const { fits, stored } = await infoWith(t, () => delete StorageManager.prototype.estimate);
  assert.deepEqual([fits, stored], [true, 1]);
});

test("it loads with no adapter.info, on the CPU and on the GPU", async (t) => {
  const old = () => {
    delete GPUAdapter.prototype.info;
    GPUAdapter.prototype.isFallbackAdapter = true;
  };
  const { backend, fallbackReason } = await infoWith(t, old, { withGpu: true });
  assert.deepEqual([backend, /software/.test(fallbackReason)], ["cpu", true]);
  assert.equal((await infoWith(t, old, { withGpu: true, options: { backend: "webgpu" } })).backend, "webgpu");
});

test("it loads on one thread where shared memory is refused, or is too small", async (t) => {
  const limited = (mostPages) => `() => {
    WebAssembly.Memory = new Proxy(WebAssembly.Memory, {
      construct(Memory, [limits]) {
        if (!limits.shared) return new Memory(limits);
        if (limits.maximum > 4096 || ${mostPages} === 0) throw new RangeError("Out of memory");
        return new Memory({ ...limits, maximum: ${mostPages} });
      },
    });
  }`;
  for (const [mostPages, hidden, threads, why] of [
    [0, 32, 1, /refused/],
    [256, 65_536, 1, /too small/],
    [256, 32, 2, /WebGPU/],
  ]) {
    const info = await infoWith(t, limited(mostPages), { hidden });
    assert.equal(info.threads, threads);
    assert.match(info.fallbackReason, why);
  }
});

test("downloads and saved sessions request persistent storage, unless that would prompt the user", async (t) => {
  const { page } = await openPage(t, {
    intercept: (request, response) => request.url === "/tiny.gguf" && !!response.end(tinyGguf()),
  });
  const persistRequests = () =>
    page.evaluate(async () => {
      let count = 0;
      navigator.storage.persist = async () => ++count > 0;
      const asks = async (work) => {
        const before = count;
        await work();
        return count > before;
      };
      const model = await load("/tiny.gguf", { cache: false });
      return [
        count > 0,
        await asks(() => model.session()),
        await asks(() => model.session({ persist: "chat" })),
        await asks(() => load("/tiny.gguf")),
        await asks(() => store.prefetch("/tiny.gguf")),
      ];
    });
  assert.deepEqual(await persistRequests(), [false, false, true, true, true]);
  await page.evaluate(
    () => void Object.defineProperty(navigator, "userAgent", { value: "Gecko/20100101 Firefox/153.0" }),
  );
  assert.deepEqual(await persistRequests(), [false, false, false, false, true]);
});
