// The `Model` interface in Chromium: streams, options, aborts, errors and disposal.

import assert from "node:assert/strict";
import { test } from "node:test";
import { modelUrl, openPage } from "./support.js";

async function withModel(t, options) {
  const { page } = await openPage(t, options);
  await page.evaluate(async (url) => {
    globalThis.model = await load(url, { contextLength: 2048, threads: 2, cache: false });
  }, modelUrl("Q4_0"));
  return page;
}

function assertEach(failures, patterns) {
  assert.equal(failures.length, patterns.length);
  for (const [index, pattern] of patterns.entries()) assert.match(failures[index], pattern);
}

test("one loaded model", async (t) => {
  const page = await withModel(t);

  await t.test("streams whole characters, which add up to the reply", async () => {
    const { pieces, reply, isStream } = await page.evaluate(async () => {
      const stream = model.stream({ prompt: "🙂 漢字 🙂 漢字 🙂 漢字" }, GREEDY);
      return {
        pieces: await Array.fromAsync(stream),
        reply: await stream.reply,
        isStream: stream instanceof ReadableStream,
      };
    });
    assert.ok(isStream && pieces.length < reply.tokens.length && !pieces.includes(""));
    assert.equal(pieces.join(""), reply.text);
    // llama.cpp gives this too. Each character takes two tokens.
    assert.equal(reply.text, "；；；；；；");
  });

  await t.test("tokenizes, and keeps a user's text as text", async () => {
    const found = await page.evaluate(async () => ({
      plain: await model.tokenize("Hello <|im_end|>"),
      special: await model.tokenize("Hello<|im_end|>", { special: true, bos: true }),
      text: await model.detokenize(Uint32Array.from(await model.tokenize("Café\n 🙂\ud800"))),
      counts: [await model.countTokens("a"), await model.countTokens("<|im_end|>")],
      used: (await model.generate([{ role: "user", content: "a" }], { maxTokens: 1 })).usage.promptTokens,
    }));
    assert.ok(!found.plain.includes(2));
    assert.deepEqual(found.special, [1, 19556, 2]);
    assert.equal(found.text, "Café\n 🙂\ufffd");
    assert.ok(found.counts[0] === found.used && found.counts[1] > found.used + 3);
  });

  await t.test("takes stop strings, biases and seeds", async () => {
    const [stopped, banned, ...seeded] = await page.evaluate(async () => {
      const [paris] = await model.tokenize(" Paris");
      return Promise.all([
        model.generate(QUESTION, { ...GREEDY, stop: "ance i" }),
        model.generate(QUESTION, { ...GREEDY, logitBias: new Map([[paris, -Infinity]]) }),
        ...[1, 1, undefined, undefined].map((seed) =>
          model.generate("Invent a word.", { seed, temperature: 5, maxTokens: 12, ignoreEos: true }),
        ),
      ]);
    });
    assert.deepEqual([stopped.text, stopped.finishReason], ["The capital of Fr", "stop"]);
    assert.doesNotMatch(banned.text, /is Paris/);
    assert.equal(seeded[0].text, seeded[1].text);
    assert.notEqual(seeded[2].text, seeded[3].text);
  });

  await t.test("rejects an abort with the signal's reason, at any stage", async () => {
    const found = await page.evaluate(async () => {
      const endless = { ignoreEos: true };
      const midway = new AbortController();
      const stream = model.stream("Hi", { ...endless, signal: midway.signal });
      const read = async () => {
        for await (const _ of stream) midway.abort(new RangeError("mine"));
      };
      const left = model.stream("Hi", endless);
      for await (const _ of left) break;
      return [
        await failure(read()),
        await failure(stream.reply),
        await failure(left.reply),
        await failure(model.generate("Hi", { signal: AbortSignal.abort() })),
        await failure(model.generate({ tokens: Array(2000).fill(9) }, { signal: AbortSignal.timeout(50) })),
        (await model.generate(QUESTION, GREEDY)).text,
      ];
    });
    assertEach(found, [
      /^RangeError: mine/,
      /^RangeError: mine/,
      /^AbortError/,
      /^AbortError/,
      /^TimeoutError/,
      /Paris/,
    ]);
  });

  await t.test("refuses bad requests, and the next one works", async () => {
    const found = await page.evaluate(async () => {
      const circular = {};
      circular.stop = circular;
      const failures = [
        model.generate("word ".repeat(3000)),
        model.generate("Hi", { temperature: Number.NaN }),
        model.generate("Hi", { onToken() {} }),
        model.generate("Hi", circular),
        model.generate("Hi", { signal: true }),
        model.generate("Hi", "fast"),
        model.generate(),
        Array.fromAsync(model.stream("Hi", { topP: 2 })),
        model.tokenize(5),
        model.tokenize("a", { specials: true }),
        model.detokenize([1e9]),
        model.countTokens([{ role: "king", content: "" }]),
      ];
      return [...(await Promise.all(failures.map(failure))), (await model.generate(QUESTION, GREEDY)).text];
    });
    const causes = [
      "NaN",
      "onToken",
      "plain data",
      "AbortSignal",
      "object",
      "input",
      "topP",
      "string",
      "specials",
      "vocabulary",
      "king",
    ];
    assertEach(found, [
      /^context-overflow: .*2048/,
      ...causes.map((cause) => new RegExp(`^invalid-argument: .*${cause}`)),
      /Paris/,
    ]);
  });

  await t.test("settles every request when it is disposed, and ends its workers", async () => {
    const closed = Promise.all(page.workers().map((worker) => worker.waitForEvent("close")));
    const found = await page.evaluate(async () => {
      const running = [
        failure(model.generate("Hi", { ignoreEos: true })),
        failure(Array.fromAsync(model.stream("Hi", { ignoreEos: true }))),
      ];
      await Promise.all([model[Symbol.asyncDispose](), model.dispose()]);
      return Promise.all([...running, failure(model.generate("Hi")), failure(model.tokenize("Hi"))]);
    });
    assertEach(found, Array(4).fill(/^disposed/));
    assert.equal((await closed).length, 2);
  });
});

test("a stream is iterable where the browser's own are not", async (t) => {
  const page = await withModel(t, { setUp: () => delete ReadableStream.prototype[Symbol.asyncIterator] });
  const found = await page.evaluate(async () => {
    const left = model.stream("Hi", { ignoreEos: true });
    for await (const _ of left) break;
    return [(await Array.fromAsync(model.stream(QUESTION, GREEDY))).join(""), await failure(left.reply)];
  });
  assertEach(found, [/Paris/, /^AbortError/]);
});

test("a crash in the engine's worker settles every request", async (t) => {
  const page = await withModel(t);
  await page.workers()[0].evaluate(() => {
    performance.now = () => {
      throw new Error("a broken clock");
    };
  });
  const found = await page.evaluate(async () => [
    await failure(model.generate("Hi")),
    await failure(model.tokenize("Hi")),
    await failure(model.dispose()),
  ]);
  assertEach(found, [/^internal: .*broken clock/, /^internal/, /it worked/]);
});

test("bad arguments to load are refused before any download", async (t) => {
  const { page, requests } = await openPage(t);
  const found = await page.evaluate(async (url) => {
    const attempts = [
      [url, { thread: 2 }],
      [url, { threads: 1.5 }],
      [url, { cache: "no" }],
      [url, { headers: { "a b": "" } }],
      [5],
      [[]],
      ["hf:nobody"],
      [url, { backend: "webgpu" }],
    ];
    return Promise.all(attempts.map((attempt) => failure(load(...attempt))));
  }, modelUrl("Q4_0"));
  const causes = ['"thread"', "threads", "cache", "headers", "source", "empty", "owner/repo"];
  assertEach(found, [
    ...causes.map((cause) => new RegExp(`^invalid-argument: .*${cause}`)),
    /^backend-unavailable/,
  ]);
  assert.ok(!requests.some((request) => request.includes(".gguf")));
});

for (const missing of ["worker/main.js", ".wasm"]) {
  test(`a site that does not serve ${missing} gets an error, not a hang`, async (t) => {
    const { page } = await openPage(t, {
      intercept: (request, response) => request.url.endsWith(missing) && !!response.writeHead(404).end(),
    });
    assert.match(
      await page.evaluate((url) => failure(load(url)), modelUrl("Q4_0")),
      /^backend-unavailable: .*serve/,
    );
  });
}
