// A projector on the GPU: beside its model, when the GPU refuses it, and after a lost device.

import assert from "node:assert/strict";
import { test } from "node:test";
import { look, TEXT_MODEL, tinyProjector } from "../vision-pair.js";
import { openPage } from "./support.js";

const FILES = { "/model": TEXT_MODEL, "/mmproj": tinyProjector() };

/** Runs in the worker. It refuses the devices whose numbers are listed, and loses the others on request. */
function controlDevices(refused) {
  const devices = [];
  const { requestDevice } = GPUAdapter.prototype;
  GPUAdapter.prototype.requestDevice = async function (descriptor) {
    if (refused.includes(devices.length)) throw new DOMException("no more devices", "OperationError");
    return devices.at(devices.push(await requestDevice.call(this, descriptor)) - 1);
  };
  new BroadcastChannel("lose").onmessage = ({ target }) => {
    for (const device of devices) device.destroy();
    target.postMessage(null);
  };
}

async function openModels(t, refused) {
  const { page } = await openPage(t, {
    withGpu: true,
    intercept: ({ url }, response) => url in FILES && !!response.end(FILES[url]),
    setUp: `globalThis.look = ${look}`,
    inWorker: `(${controlDevices})(${JSON.stringify(refused)})`,
  });
  const expected = await page.evaluate(async () => {
    const cpu = await load("/model", { projector: "/mmproj", backend: "cpu", threads: 1 });
    const seen = [await look(cpu), await look(cpu, 90)];
    await cpu.dispose();
    globalThis.model = await load("/model", { projector: "/mmproj", backend: "webgpu", threads: 1 });
    return seen;
  });
  return { page, expected };
}

function assertClose(found, expected) {
  assert.ok(
    expected.every((value, at) => Math.abs(found[at] - value) < 0.02),
    `${found} is not ${expected}`,
  );
}

test("the encoder runs on the GPU with its model, and is loaded again after a lost device", async (t) => {
  const { page, expected } = await openModels(t, []);
  assertClose(await page.evaluate(() => look(model)), expected[0]);
  assert.equal(await page.evaluate(() => model.info.fallbackReason), undefined);
  const afterLoss = await page.evaluate(async () => {
    const channel = new BroadcastChannel("lose");
    channel.postMessage(null);
    await new Promise((resolve) => channel.addEventListener("message", resolve));
    return look(model, 90);
  });
  assertClose(afterLoss, expected[1]);
});

test("the encoder falls back to the CPU, and says why", async (t) => {
  const { page, expected } = await openModels(t, [1]);
  assertClose(await page.evaluate(() => look(model)), expected[0]);
  assert.match(await page.evaluate(() => model.info.fallbackReason), /projector runs on the CPU/);
});
