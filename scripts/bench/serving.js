// The trials of `npm run bench:serving`. `measure` is sent to the page as text.

/** @import { GenerateOptions, LoadOptions, Model } from "../../dist/index.js" */
/** @typedef {{ label: string, pairs: [number, number][], note: string }} Row */

export const TRIALS = [
  "streams",
  "session",
  "schema",
  "record",
  "cache",
  "lookup",
  "draft",
  "abort",
  "typing",
  "busy",
  "crowded",
];

/**
 * @param {{ name: string, urls: string[], rounds: number, hasEarlier: boolean }} trial
 * @returns {Promise<Row[]>}
 */
export async function measure({ name, urls: [small = "", medium = "", large = ""], rounds, hasEarlier }) {
  /** @type {typeof import("../../dist/index.js")} */
  const minnow = await import(`${location.origin}/dist/index.js`);
  /** @type {(url: string, options?: LoadOptions) => Promise<Model>} */
  const load = (url, options) => minnow.load(url, { backend: "cpu", threads: 2, draft: false, ...options });
  const greedy = { temperature: 0, cachePrompt: false };
  const code = `function totalPrice(items, taxRate) {
  let total = 0;
  for (const item of items) {
    if (item.quantity <= 0) continue;
    total += item.price * item.quantity;
  }
  if (total > 100) total -= total * 0.05;
  return Math.round(total * (1 + taxRate) * 100) / 100;
}`;
  /** @type {Record<string, [string, GenerateOptions]>} */
  const tasks = {
    editing: [`Rename the variable total to sum in this code, and give the whole code.\n\n${code}`, greedy],
    chat: ["Why do leaves change colour in autumn?", greedy],
    code: ["Write a Python function that merges two sorted lists.", greedy],
    "no use": [
      "Write an odd story.",
      { temperature: 3, topK: 0, topP: 1, seed: 1, ignoreEos: true, cachePrompt: false },
    ],
  };

  /** @type {(label: string, without: () => Promise<number>, withIt: () => Promise<number>, note?: () => string) => Promise<Row>} */
  async function compare(label, without, withIt, note = () => "") {
    /** @type {Row["pairs"]} */
    const pairs = [];
    for (let round = 0; round < rounds; round++) pairs.push([await without(), await withIt()]);
    return { label, pairs, note: note() };
  }

  /** @type {(url: string, draft: string, names: string[]) => Promise<Row[]>} */
  async function speculating(url, draft, names) {
    const [plain, rows] = [await load(url), /** @type {Row[]} */ ([])];
    for (const task of names) {
      const [model, [prompt = "", options] = []] = [await load(url, { draft }), tasks[task]];
      let drafted = 0;
      let accepted = 0;
      /** @param {Model} chosen */
      const speed = async (chosen) => {
        const reply = await chosen.generate(prompt, { maxTokens: 128, ...options });
        drafted += reply.speculation?.draftedTokens ?? 0;
        accepted += reply.speculation?.acceptedTokens ?? 0;
        return reply.timings.decodeTokensPerSecond;
      };
      const note = () => `${accepted} of ${drafted} draft tokens accepted, in all rounds`;
      rows.push(
        await compare(
          `${name}, ${task}: tokens a second`,
          () => speed(plain),
          () => speed(model),
          note,
        ),
      );
      await model.dispose();
    }
    return rows;
  }

  /** @param {() => Promise<unknown>} work */
  async function milliseconds(work) {
    const began = performance.now();
    await work();
    return performance.now() - began;
  }

  /** @type {(label: string, threads: [number, number]) => Promise<Row>} */
  async function compareThreads(label, [fewer, more]) {
    const [without, withMore] = [
      await load(medium, { threads: fewer }),
      await load(medium, { threads: more }),
    ];
    /** @param {Model} model */
    const speed = async (model) =>
      (await model.generate({ prompt: "Once" }, { maxTokens: 128, ignoreEos: true })).timings
        .decodeTokensPerSecond;
    return compare(
      label,
      () => speed(without),
      () => speed(withMore),
    );
  }

  /** @type {Record<string, () => Promise<Row[]>>} */
  const trials = {
    async streams() {
      const model = await load(medium, { maxConcurrent: 8 });
      /** @param {number} length */
      const total = async (length) => {
        const ask = (/** @type {unknown} */ _, /** @type {number} */ seed) =>
          model.generate(
            { prompt: `Story ${seed}:` },
            { seed, maxTokens: 96, ignoreEos: true, cachePrompt: false },
          );
        return (1000 * 96 * length) / (await milliseconds(() => Promise.all(Array.from({ length }, ask))));
      };
      return [
        await compare(
          "8 streams: total tokens a second",
          () => total(1),
          () => total(8),
        ),
      ];
    },

    async session() {
      const system = Array.from(
        { length: 151 },
        (_, pond) => `Pond ${pond + 100} holds ${100 + ((pond * 37) % 900)} small fish.`,
      ).join(" ");
      let note = "";
      /** Only the model is loaded beforehand. */
      const firstToken = async (/** @type {boolean} */ isCold) => {
        if (isCold) await minnow.sessions.remove("bench");
        const model = await load(medium);
        const began = performance.now();
        const stream = model
          .session({ system, persist: "bench" })
          .stream("Name a pond.", { temperature: 0, maxTokens: 2 });
        await stream.getReader().read();
        const ms = performance.now() - began;
        const { usage } = await stream.reply;
        note = `${usage.cachedTokens} of ${usage.promptTokens} tokens restored`;
        await model.dispose();
        return ms;
      };
      return [
        await compare(
          "saved session: ms to the first token",
          () => firstToken(true),
          () => firstToken(false),
          () => note,
        ),
      ];
    },

    async schema() {
      const model = await load(medium);
      const properties = {
        name: { type: "string" },
        length: { type: "number" },
        description: { type: "string" },
      };
      const items = {
        type: "object",
        properties,
        required: Object.keys(properties),
        additionalProperties: false,
      };
      /** @param {GenerateOptions} options */
      const ask = async (options) =>
        (
          await model.generate("Describe five fish, as JSON.", {
            seed: 1,
            maxTokens: 128,
            cachePrompt: false,
            ...options,
          })
        ).timings;
      const shaped = { schema: { type: "array", items, minItems: 20 } };
      const first =
        (await milliseconds(() => ask({ ...shaped, maxTokens: 1 }))) -
        (await milliseconds(() => ask({ maxTokens: 1 })));
      const speed = async (/** @type {GenerateOptions} */ options) =>
        (await ask(options)).decodeTokensPerSecond;
      const note = () => `the first use takes ${first.toFixed(0)} ms more`;
      return [
        await compare(
          "schema: tokens a second",
          () => speed({ ignoreEos: true }),
          () => speed(shaped),
          note,
        ),
      ];
    },

    async record() {
      const text = { type: "string" };
      const properties = {
        first_name: text,
        last_name: text,
        age: { type: "integer" },
        city: text,
        occupation: text,
        is_married: { type: "boolean" },
      };
      const schema = {
        type: "object",
        properties,
        required: Object.keys(properties),
        additionalProperties: false,
      };
      const question = "As JSON: Mara Lind, 41, is a married baker in Oslo.";
      /** @type {(model: Model, options?: GenerateOptions) => () => Promise<number>} */
      const time = (model, options) => () =>
        milliseconds(() => model.generate(question, { ...greedy, schema, ...options }));
      const model = await load(medium, { draft: "lookup" });
      /** @type {typeof minnow | false} */
      const earlier = hasEarlier && (await import(`${location.origin}/earlier/index.js`));
      const hidden = { showSchema: false };
      const without = earlier
        ? time(await earlier.load(medium, { backend: "cpu", threads: 2, cache: false }))
        : time(await load(medium), hidden);
      // The first use starts the grammar compiler.
      for (const run of [without, time(model, hidden)]) await run();
      return [
        await compare("six fields: ms", without, time(model, hidden)),
        await compare("six fields, with the schema shown: ms", without, time(model)),
      ];
    },

    async typing() {
      const model = await load(medium);
      let seed = 0;
      /** The tokens that would be computed in the time that the aborted tries had, and those that were kept. */
      const retry = async () => {
        const tokens = (/** @type {number} */ first) =>
          Array.from({ length: 420 }, (_, index) => 100 + first + ((index * 7919) % 40_000));
        const { timings } = await model.generate({ tokens: tokens(++seed) }, { maxTokens: 1 });
        const prompt = { tokens: tokens(++seed) };
        const [tries, tokensEach] = [6, 60];
        const ms = Math.round((1000 * tokensEach) / timings.prefillTokensPerSecond);
        for (let turn = 0; turn < tries; turn++)
          await model
            .generate(prompt, { maxTokens: 1, signal: AbortSignal.timeout(ms) })
            .catch(() => undefined);
        const { usage } = await model.generate(prompt, { maxTokens: 1 });
        return usage.cachedTokens / tries;
      };
      return [
        await compare("typing: tokens of work in an aborted try, and tokens kept", async () => 60, retry),
      ];
    },

    async busy() {
      const spin = URL.createObjectURL(new Blob(["for (;;);"], { type: "text/javascript" }));
      const others = [new Worker(spin), new Worker(spin)];
      const row = await compareThreads("beside two busy threads, 1 thread and 2: tokens a second", [1, 2]);
      for (const worker of others) worker.terminate();
      return [row];
    },

    crowded: async () => [await compareThreads("2 threads and 8: tokens a second", [2, 8])],

    async cache() {
      const [plain, rows] = [await load(medium), /** @type {Row[]} */ ([])];
      const tokens = Array.from({ length: 2048 }, (_, index) => 100 + ((index * 7919) % 40_000));
      /** @param {Model} model */
      const speed = async (model) =>
        (await model.generate({ tokens }, { maxTokens: 64, ignoreEos: true })).timings.decodeTokensPerSecond;
      for (const kvCache of /** @type {const} */ (["q8_0", "q4_0"])) {
        const model = await load(medium, { kvCache });
        const row = await compare(
          `${kvCache} cache, 2,048 deep: tokens a second`,
          () => speed(plain),
          () => speed(model),
        );
        const share = (await model.stats()).cacheBytes / (await plain.stats()).cacheBytes;
        rows.push({ ...row, note: `${share.toFixed(3)} of the memory` });
        await model.dispose();
      }
      return rows;
    },

    lookup: () => speculating(medium, "lookup", ["editing", "chat", "no use"]),
    draft: () => speculating(large, small, ["chat", "code", "no use"]),

    async abort() {
      const model = await load(small);
      /** The worst of ten waits until the engine holds no page. */
      const worst = async (/** @type {number} */ length) => {
        const waits = [];
        for (let turn = 0; turn < 10; turn++) {
          const controller = new AbortController();
          const options = { ignoreEos: true, cachePrompt: false, signal: controller.signal };
          model.generate({ tokens: Array(length).fill(100) }, options).catch(() => undefined);
          await new Promise((resolve) => setTimeout(resolve, 100 + 37 * turn));
          controller.abort();
          waits.push(
            await milliseconds(async () => {
              while ((await model.stats()).cachePages.used > 0);
            }),
          );
        }
        return Math.max(...waits);
      };
      return [
        await compare(
          "abort: worst ms in decode, and in prefill",
          () => worst(1),
          () => worst(4000),
        ),
      ];
    },
  };
  return (await trials[name]?.()) ?? [];
}
