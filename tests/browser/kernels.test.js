// Every build's CPU kernels against the reference back end, in Chromium.

import assert from "node:assert/strict";
import { test } from "node:test";
import { openPage } from "./support.js";

for (const build of ["simd128", "relaxed"]) {
  test(`every ${build} kernel agrees with the reference in Chromium`, async (t) => {
    const { page } = await openPage(t);
    const report = await page.evaluate(async (url) => {
      const { exports } = (await WebAssembly.instantiateStreaming(fetch(url))).instance;
      const address = exports.run_checks() >>> 0;
      const bytes = new Uint8Array(exports.memory.buffer, address);
      return new TextDecoder().decode(bytes.subarray(0, bytes.indexOf(0)));
    }, `/kernels/${build}.wasm`);
    t.diagnostic(report);
    assert.match(report, new RegExp(`^ok: [1-9]\\d+ outputs on ${build}`));
  });
}
