// The WebGPU back end in Chromium, on its software adapter. This checks results, not speed.

import assert from "node:assert/strict";
import { test } from "node:test";
import { needsData } from "../support.js";
import { assertAdapts, assertAgrees, assertEmbeds, serveTiny } from "./architectures.js";
import { addGpuHelpers, openSpied, STORY } from "./gpu-support.js";
import { openPage } from "./support.js";
import { addTelemetry } from "./telemetry.js";

const LAYERS = 5;

test("webgpu and a hybrid split give the CPU's log-probabilities", needsData, async (t) => {
  const { page } = await openPage(t, { withGpu: true, setUp: addGpuHelpers });
  const [cpu, ...others] = await page.evaluate(async () => {
    const found = [];
    for (const options of [{ backend: "cpu" }, { backend: "webgpu" }, { backend: "webgpu", gpuLayers: 2 }]) {
      const model = await loadStories(options);
      // Long enough for the tiled kernels, and for two KV splits in attention.
      const prompt = "Tom and Lily went to the park. They saw a big dog. ".repeat(4);
      const [reply, sampled] = await Promise.all([
        model.generate({ prompt }, { temperature: 0, maxTokens: 4, logprobs: 3 }),
        tellStory(model, { temperature: 0.8, seed: 5 }),
      ]);
      found.push({
        info: model.info,
        reply,
        texts: [sampled.text, (await tellStory(model, { temperature: 0.8, seed: 5 })).text],
      });
      await model.dispose();
    }
    return found;
  });
  assert.ok(cpu.reply.usage.promptTokens > 64);
  assert.deepEqual(
    others.map(({ info }) => [info.backend, info.gpuLayers, info.fallbackReason]),
    [
      ["webgpu", LAYERS, undefined],
      ["hybrid", 2, undefined],
    ],
  );
  const flat = (reply) => reply.logprobs.flatMap(({ top }) => top.map(({ logprob }) => logprob));
  for (const { info, reply, texts } of others) {
    assert.deepEqual([reply.tokens, texts], [cpu.reply.tokens, cpu.texts]);
    const worst = Math.max(
      ...flat(reply).map((logprob, index) => Math.abs(logprob - flat(cpu.reply)[index])),
    );
    t.diagnostic(`${info.backend}: the worst log-probability is off by ${worst.toExponential(1)}`);
    assert.ok(worst < 0.01);
  }
});

test(
  "a decoded token takes one submit, 8 dispatches a layer at most, and no new object",
  needsData,
  async (t) => {
    const { page } = await openSpied(t);
    const TOKENS = 4;
    const [start, short, long] = await page.evaluate(async (more) => {
      const model = await loadStories({ backend: "webgpu" });
      // Deep enough that attention is split, which takes one more dispatch.
      const ask = async (maxTokens) => {
        await model.generate(
          { tokens: new Array(70).fill(300) },
          { temperature: 0, maxTokens, ignoreEos: true },
        );
        return spy();
      };
      return [await ask(1), await ask(1), await ask(1 + more)];
    }, TOKENS);
    const each = (name) => (long[name] - short[name] - (short[name] - start[name])) / TOKENS;
    t.diagnostic(
      `${each("dispatches")} dispatches for ${LAYERS} layers, and ${each("readBytes")} bytes read`,
    );
    assert.ok(each("dispatches") > LAYERS && each("dispatches") <= 8 * LAYERS);
    assert.deepEqual([each("submits"), each("passes"), each("readBytes")], [1, 1, 4]);
    assert.ok(start.objects > 0);
    assert.deepEqual([long.objects, long.blockingCompiles], [start.objects, 0]);
  },
);

test(
  "destroying the device in mid-stream loses no text, and downloads nothing again",
  needsData,
  async (t) => {
    const { page, requests } = await openSpied(t);
    await addTelemetry(page);
    const found = await page.evaluate(async () => {
      otel.instrument({ meterProvider: listingProvider });
      const options = { temperature: 0.8, seed: 5, maxTokens: 8 };
      const model = await loadStories({ backend: "webgpu" });
      const expected = (await tellStory(model, options)).text;
      await spy({ destroyIn: 5 });
      let text = "";
      for await (const piece of model.stream({ prompt: "Once upon a time" }, options)) text += piece;

      return {
        expected,
        text,
        info: model.info,
        counts: await spy(),
        losses: measured.filter(({ name }) => name === "minnow.device.losses").map(({ value }) => value),
      };
    });
    assert.deepEqual([found.text, found.losses], [found.expected, [0, 1]]);
    assert.deepEqual([found.info.backend, found.counts.devices], ["webgpu", 2]);
    assert.equal(requests.filter((request) => /^GET.*gguf/.test(request)).length, 1);
  },
);

test(
  "with no second device, auto continues on the CPU and webgpu rejects until there is one",
  needsData,
  async (t) => {
    const run = async (backend) =>
      (await openSpied(t, { poseAsHardware: true })).page.evaluate(async (backend) => {
        // With `gpuLayers`, auto takes the GPU however slow it is.
        const model = await loadStories({ backend, gpuLayers: 99 });
        const before = model.info.backend;
        // One is lost in mid-reply, and the other while it is idle.
        await spy({ noAdapter: true, ...(backend === "auto" ? { destroyIn: 3 } : { destroy: true }) });
        const outcome = await tellStory(model).then(
          ({ text }) => text,
          (error) => error.code,
        );
        const { info } = model;
        await spy({ noAdapter: false });
        const later = (await tellStory(model)).text;
        await model.dispose();
        return { before, outcome, info, later };
      }, backend);
    const auto = await run("auto");
    const named = await run("webgpu");
    assert.deepEqual([auto.before, auto.info.backend, named.outcome], ["webgpu", "cpu", "device-lost"]);
    assert.match(auto.info.fallbackReason, /no adapter/);
    for (const text of [auto.outcome, auto.later, named.later]) assert.match(text, STORY);
  },
);

test("a prompt that always resets the device ends on the CPU", needsData, async (t) => {
  const { page } = await openSpied(t, { poseAsHardware: true, destroyPrompts: true });
  const [reply, info] = await page.evaluate(async () => {
    const model = await loadStories({ gpuLayers: 99 });
    return [await model.generate({ tokens: new Array(20).fill(300) }, GREEDY), model.info];
  });
  assert.equal(reply.tokens.length, 12);
  assert.match(info.fallbackReason, /again and again/);
});

// Between them, these use every shader that llama does not.
test("MoE, recurrent layers, sliding windows and embeddings are correct on webgpu", async (t) => {
  const { page } = await openPage(t, { withGpu: true, intercept: serveTiny });
  for (const name of ["qwen3moe", "qwen35", "gemma4", "granitehybrid-moe", "jamba-dense", "rwkv7"])
    await assertAgrees(page, name, { backend: "webgpu" });
  await assertEmbeds(t, page, { backend: "webgpu" }, 2);
});

test("LoRA, speculative decoding, a regex and a saved q8_0 KV cache work on webgpu", async (t) => {
  const { page } = await openPage(t, { withGpu: true, intercept: serveTiny });
  await assertAdapts(page, { backend: "webgpu" });
  const [cpu, gpu] = await page.evaluate(async () => {
    const chatTemplate = "{% for m in messages %}{{ m.content }}{% endfor %}";
    const found = [];
    for (const backend of ["cpu", "webgpu"]) {
      const replies = [];
      for (const options of [{ regex: "(ab){20}" }, { logitBias: { 1: 99 } }]) {
        const model = await load("/tiny/llama-3.2", {
          backend,
          chatTemplate,
          draft: "lookup",
          kvCache: "q8_0",
          contextLength: 256,
        });
        replies.push(
          await model
            .session({ persist: backend })
            .generate("a".repeat(40), { temperature: 0, maxTokens: 41, logprobs: 0, ...options }),
        );
        await model.dispose();
      }
      found.push(replies);
    }
    return found;
  });
  assert.deepEqual([gpu[0].text, gpu[1].tokens], ["ab".repeat(20), cpu[1].tokens]);
  assert.ok(gpu[1].usage.cachedTokens >= 32 && gpu[1].speculation.acceptedTokens > 0);
  assert.ok(Math.abs(gpu[1].logprobs[0].logprob - cpu[1].logprobs[0].logprob) < 0.02);
});

const FAULTS = [
  ["no adapter", { noAdapter: true }, /no adapter/],
  ["a shader that does not compile", { edit: ["fn activate", "fn broken"] }, /refused/],
  ["a wrong answer", { edit: ["polynomial / (1.0 +", "polynomial * (1.0 +"] }, /wrong answer/],
  ["a trap in the GPU's module", { trap: true }, /crashed/],
];
for (const [name, settings, cause] of FAULTS) {
  test(`with ${name}, auto falls back and webgpu rejects`, needsData, async (t) => {
    const { page } = await openSpied(t, { poseAsHardware: true, ...settings });
    const [info, text, refusal] = await page.evaluate(async () => {
      const model = await loadStories();
      return [model.info, (await tellStory(model)).text, await failure(loadStories({ backend: "webgpu" }))];
    });
    assert.equal(info.backend, "cpu");
    assert.match(info.fallbackReason, cause);
    assert.match(text, STORY);
    assert.match(refusal, new RegExp(`^backend-unavailable: .*${cause.source}`, "s"));
  });
}

test(
  "auto prefers the CPU to a software adapter, and does not fetch the GPU's module",
  needsData,
  async (t) => {
    const { page, requests } = await openSpied(t);
    assert.match((await page.evaluate(async () => (await loadStories()).info)).fallbackReason, /software/);
    assert.ok(!requests.some((request) => request.endsWith("gpu.wasm")));
  },
);

test("faulty subgroups fall back to the baseline, and low memory to a split", needsData, async (t) => {
  const edit = ["return subgroupBroadcast(first, 0u) + invocation.lane", "return 0u"];
  const { page } = await openSpied(t, { edit, roomForLayers: 3 });
  const [info, text] = await page.evaluate(async () => {
    const model = await loadStories({ backend: "webgpu" });
    return [model.info, (await tellStory(model)).text];
  });
  assert.deepEqual([info.backend, info.gpuLayers], ["hybrid", 3]);
  assert.match(
    info.fallbackReason,
    /3 of its 5 layers: the GPU has too little memory.*optional features.*wrong answer/,
  );
  assert.equal(info.tuning.kernels[0].candidates[0].check, "wrong");
  assert.match(text, STORY);
});

test(
  "a KV cache that outgrows the GPU moves layers to the CPU, and the reply goes on",
  needsData,
  async (t) => {
    const { page } = await openSpied(t);
    const [before, info, tokens] = await page.evaluate(async () => {
      const model = await loadStories({ backend: "webgpu", contextLength: 512 });
      const before = model.info.backend;
      await spy({ roomForLayers: 4 });
      const reply = await model.generate({ tokens: Array(257).fill(100) }, { maxTokens: 2, ignoreEos: true });
      return [before, model.info, reply.tokens];
    });
    assert.deepEqual([before, info.gpuLayers, tokens.length], ["webgpu", 3, 2]);
    assert.match(info.fallbackReason, /too little memory for a longer KV cache/);
  },
);

test("a validation error rejects the request, and an abort or a dispose ends one", needsData, async (t) => {
  const { page } = await openSpied(t);
  const [invalid, text, disposed] = await page.evaluate(async () => {
    const model = await loadStories({ backend: "webgpu" });
    await spy({ invalid: true });
    const invalid = await failure(tellStory(model));
    await spy({ invalid: false });
    for await (const _ of model.stream({ prompt: "Tom" })) break;
    const { text } = await tellStory(model);
    const unfinished = failure(tellStory(model, { maxTokens: 400, ignoreEos: true }));
    await spy();
    await model.dispose();
    return [invalid, text, await unfinished];
  });
  assert.match(invalid, /^internal: WebGPU refused/);
  assert.match(text, STORY);
  assert.match(disposed, /^disposed/);
});
