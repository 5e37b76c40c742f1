// `model.fetch` and the Responses API, through the official OpenAI client and beside `minnow serve`.

import assert from "node:assert/strict";
import { join } from "node:path";
import { after, test } from "node:test";
import { load } from "minnow-llm";
import OpenAI from "openai";
import { zodResponsesFunction, zodTextFormat } from "openai/helpers/zod";
import { z } from "zod";
import { serve } from "../command/server.js";
import { FIRST_EXTRA, i32, tinyFile, USER_DEFINED } from "../gguf.js";
import { assertEmbeds, collect } from "../openai.js";
import { testFiles } from "../support.js";
import { using } from "./support.js";

const SCRIPT = ["<think>", "Hmm", "</think>", "Yes", "Sir"];
const MIDDLE = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"];
const CONTROL = 3;
const END = 2;
const byteToken = (character) => 3 + character.charCodeAt(0);

const file = tinyFile({
  extraTokens: [...SCRIPT.map((text) => [text, USER_DEFINED]), ...MIDDLE.map((text) => [text, CONTROL])],
  metadata: {
    "tokenizer.ggml.eos_token_id": i32(END),
    "tokenizer.chat_template":
      "{% for m in messages %}<s>{{ m.role }}\n" +
      "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}</s>" +
      "{% endfor %}{% if add_generation_prompt %}<s>assistant\n" +
      "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}",
  },
});
const model = await load(file, { threads: 1, contextLength: 1024 });
after(model.dispose);
const clientOf = ({ fetch }) => new OpenAI({ fetch, apiKey: "unused", maxRetries: 0 });
const client = clientOf(model);

/** Makes the model say `SCRIPT` and stop: each token is favoured over the next, until it has been used. */
const SCRIPTED = {
  temperature: 0,
  presence_penalty: 100,
  logit_bias: Object.fromEntries(
    [...SCRIPT.map((_, index) => FIRST_EXTRA + index), END].map((token, index) => [token, 500 - 18 * index]),
  ),
};
const city = z.object({ city: z.enum(["Paris"]) });
const weather = zodResponsesFunction({ name: "weather", parameters: city });
const messages = [{ role: "user", content: "Hi" }];
/** The only answer that fits has a banned token, so the reply fails after it has begun. */
const DOOMED = {
  seed: 1,
  logit_bias: { [byteToken("q")]: "-Infinity" },
  chat_template_kwargs: { enable_thinking: false },
};
const doomedFormat = { name: "answer", schema: { enum: ["aq"] } };

test("fetch gives the statuses, headers and bytes that minnow serve gives", async (t) => {
  const { origin } = await serve(t, file, "--name", model.info.architecture, "--context", 1024);
  const generating = [
    ["chat/completions", { messages, ...SCRIPTED, stream_options: { include_usage: true } }],
    [
      "chat/completions",
      { messages, ...DOOMED, response_format: { type: "json_schema", json_schema: doomedFormat } },
    ],
    [
      "chat/completions",
      { messages, response_format: { type: "json_schema", json_schema: { schema: { type: "fish" } } } },
    ],
    ["completions", { prompt: "Hi", ...SCRIPTED, max_tokens: 2 }],
    ["completions", { prompt: "a".repeat(2000) }],
    ["responses", { input: "Hi", ...SCRIPTED }],
    ["responses", { input: "Hi", ...DOOMED, text: { format: { type: "json_schema", ...doomedFormat } } }],
    ["responses", { input: "Hi", previous_response_id: "resp_1" }],
  ];
  const requests = [
    ...generating.flatMap(([path, body]) =>
      [false, true].map((stream) => ["POST", `/v1/${path}`, JSON.stringify({ ...body, stream })]),
    ),
    ...["", "{", "[]", "null", '\ufeff{"n":2}', " ".repeat(4e6 + 1)].map((body) => [
      "POST",
      "/v1/completions",
      body,
    ]),
    ["POST", "/v1/embeddings", '{"input":"a"}'],
    ["POST", "/v1/models", "{}"],
    ["OPTIONS", "/v1/responses"],
    ...["/health", "/v1/models?a=1", "/v1/models/a%2F%", "/v1/responses/resp_1", "/v1/responses"].map(
      (path) => ["GET", path],
    ),
  ];
  const describe = async (response) => ({
    status: response.status,
    headers: ["content-type", "cache-control"].map((name) => response.headers.get(name)),
    // Ids and times are each response's own, and only the server has flags to advise.
    text: (await response.text())
      .replace(/(?<=[-_])[\da-f]{16}|(?<="created(_at)?":)\d+|; the server's --max-body raises that/g, "")
      .replace("--context", "contextLength"),
  });
  const statuses = new Set();
  for (const [method, path, body] of requests) {
    const expected = await describe(await fetch(origin + path, { method, body }));
    assert.deepEqual(
      await describe(await model.fetch(path, { method, body })),
      expected,
      body?.slice(0, 300),
    );
    statuses.add(expected.status);
  }
  assert.deepEqual([...statuses].sort(), [200, 400, 404, 413]);
});

test("fetch is cancelled by a signal or by its reader, and rejects once the model is gone", async (t) => {
  const { fetch, stats, dispose } = await using(t, file, { threads: 1 });
  const url = "https://model.invalid/v1/completions";
  const endless = (stream) => ({
    method: "POST",
    body: JSON.stringify({ prompt: "a", ignore_eos: true, stream }),
  });
  const assertIdle = async () => assert.equal((await stats()).cachePages.used, 0);
  const reason = new Error("enough");

  await assert.rejects(fetch(url, { ...endless(false), signal: AbortSignal.abort(reason) }), reason);
  const controller = new AbortController();
  const aborted = await fetch(new Request(url, { ...endless(true), signal: controller.signal }));
  controller.abort(reason);
  await assert.rejects(aborted.text(), reason);
  await assertIdle();
  await (await fetch(new URL(url), endless(true))).body.cancel();
  await assertIdle();

  const cut = await fetch(url, endless(true));
  await dispose();
  await assert.rejects(cut.text(), { code: "disposed" });
  await assert.rejects(fetch("/v1/models"), { code: "disposed" });
});

test("the openai client embeds through fetch, and may do what the overflow error advises", async (t) => {
  const embedder = await using(t, join(testFiles.models, "MiniLM-Q8_0.gguf"), { contextLength: 32 });
  await assertEmbeds(clientOf(embedder));
  const input = ["Short", "word ".repeat(40)];
  const [expected] = await embedder.embed(input[1], { truncate: true });
  for (const { embeddings, responses } of [embedder, clientOf(embedder)]) {
    await assert.rejects(embeddings.create({ input }), /input\[1]: .*truncate: true/);
    const { data, usage } = await embeddings.create({ input, truncate: true });
    assert.deepEqual([data[1].embedding, usage.prompt_tokens], [[...expected], 3 + 32]);
    await assert.rejects(responses.create({ input: "Hi" }), {
      code: "unsupported-model",
      message: /no chat model/,
    });
  }
});

test("a response has reasoning and text, whole or as events that the openai client can follow", async () => {
  const body = { model: "any", input: "Hi", ...SCRIPTED };
  const summarize = ({ status, output, output_text, usage }) => [
    status,
    output.map((item) => [item.type, item.status, (item.summary ?? item.content)[0].text]),
    output_text,
    [usage.output_tokens, usage.output_tokens_details.reasoning_tokens],
  ];
  const output = [
    ["reasoning", "completed", "Hmm"],
    ["message", "completed", "YesSir"],
  ];
  const stream = client.responses.stream(body);
  const snapshots = [];
  stream.on("response.output_text.delta", ({ snapshot }) => snapshots.push(snapshot));
  const events = await collect(stream);
  const ownEvents = await collect(model.responses.create({ ...body, stream: true }));
  for (const response of [
    await client.responses.create(body),
    await model.responses.create(body),
    await stream.finalResponse(),
    ownEvents.at(-1).response,
  ])
    assert.deepEqual(summarize(response), ["completed", output, "YesSir", [5, 2]]);
  assert.deepEqual(snapshots, ["Yes", "YesSir"]);
  const item = (part, text, deltas) => [
    "output_item.added",
    `${part}.added`,
    ...Array(deltas).fill(`${text}.delta`),
    `${text}.done`,
    `${part}.done`,
    "output_item.done",
  ];
  const order = [
    ...["created", "in_progress"],
    ...item("reasoning_summary_part", "reasoning_summary_text", 1),
    ...item("content_part", "output_text", 2),
    "completed",
  ];
  for (const all of [events, ownEvents])
    assert.deepEqual(
      all.map(({ sequence_number, type }) => [sequence_number, type]),
      order.map((name, index) => [index, `response.${name}`]),
    );

  const cut = await client.responses.create({ ...body, max_output_tokens: 4, top_logprobs: 2 });
  assert.deepEqual(summarize(cut), [
    "incomplete",
    [output[0], ["message", "incomplete", "Yes"]],
    "Yes",
    [4, 2],
  ]);
  const last = cut.output[1].content[0].logprobs.at(-1);
  assert.deepEqual(
    [cut.incomplete_details.reason, last.token, last.top_logprobs.length],
    ["max_output_tokens", "Yes", 2],
  );

  const doomed = {
    input: "Hi",
    ...DOOMED,
    text: { format: { type: "json_schema", ...doomedFormat } },
    stream: true,
  };
  for (const { responses } of [client, model])
    await assert.rejects(collect(responses.create(doomed)), /logit_bias/);
});

test("a response fits its text.format, and calls functions up to the limit", async () => {
  const body = { input: "Hi", seed: 1, reasoning: { effort: "none" } };
  const parsed = await client.responses.parse({ ...body, text: { format: zodTextFormat(city, "city") } });
  assert.deepEqual(parsed.output_parsed, { city: "Paris" });
  const own = await model.responses.create({
    ...body,
    text: { format: { type: "json_schema", schema: city } },
  });
  assert.deepEqual(JSON.parse(own.output_text), { city: "Paris" });

  const calling = { ...body, tools: [weather], tool_choice: "required" };
  const calls = ({ output }) =>
    output.map(({ name, status, parsed_arguments }) => [name, status, parsed_arguments]);
  const call = ["weather", "completed", { city: "Paris" }];
  const streamed = await client.responses.stream({ ...calling, parallel_tool_calls: false }).finalResponse();
  assert.deepEqual(calls(streamed), [call]);
  // It would rather call again than end.
  const twice = await client.responses.parse({ ...calling, max_tool_calls: 2, logit_bias: { [END]: -100 } });
  assert.deepEqual(calls(twice), [call, call]);
  const named = { ...calling, tool_choice: { type: "function", name: "weather" } };
  const whole = await client.responses.parse(named);
  const deltas = (await collect(client.responses.create({ ...named, stream: true }))).flatMap(
    ({ delta }) => delta ?? [],
  );
  assert.deepEqual([calls(whole), deltas.join("")], [[call], whole.output[0].arguments]);

  const answer = { type: "function_call_output", call_id: whole.output[0].call_id, output: "Sunny" };
  const input = [...messages, ...whole.output, answer, ...parsed.output, ...messages];
  await client.responses.create({ ...calling, input, tool_choice: "none", max_output_tokens: 1 });
});

test("input items, prefill and suffix give the prompts that the package's own inputs give", async () => {
  // A random model's log-probabilities change with any byte of its prompt.
  const expected = async (input, options) =>
    (await model.generate(input, { maxTokens: 1, temperature: 0, logprobs: 0, ...options })).logprobs[0]
      .logprob;
  const ofResponse = async (body) => {
    const include = ["message.output_text.logprobs"];
    const { output } = await client.responses.create({
      max_output_tokens: 1,
      temperature: 0,
      include,
      ...body,
    });
    return output[0].content[0].logprobs[0].logprob;
  };
  const ofChat = async (body) => {
    const { choices } = await client.chat.completions.create({
      max_tokens: 1,
      temperature: 0,
      logprobs: true,
      ...body,
    });
    return choices[0].logprobs.content[0].logprob;
  };

  const call = (id) => ({
    type: "function_call",
    call_id: id,
    name: "weather",
    arguments: '{"city":"Paris"}',
  });
  const input = [
    { role: "developer", content: "No jokes." },
    { type: "message", role: "user", content: [{ type: "input_text", text: "Hi" }] },
    { type: "item_reference", id: "rs_1" },
    { type: "reasoning", id: "rs_2", summary: [{ type: "summary_text", text: "Look." }] },
    { role: "assistant", id: "msg_1", content: [{ type: "output_text", text: "Wait.", annotations: [] }] },
    call("a"),
    call("b"),
    { type: "function_call_output", call_id: "a", output: "Sun" },
    { type: "function_call_output", call_id: "b", output: [{ type: "input_text", text: "Rain" }] },
  ];
  const toolCalls = ["a", "b"].map((id) => ({ id, name: "weather", arguments: { city: "Paris" } }));
  const history = [
    { role: "system", content: "Be brief." },
    input[0],
    ...messages,
    { role: "assistant", content: "Wait.", reasoning: "Look.", toolCalls },
    { role: "tool", toolCallId: "a", content: "Sun" },
    { role: "tool", toolCallId: "b", content: "Rain" },
  ];
  assert.equal(await ofResponse({ instructions: "Be brief.", input }), await expected(history));
  assert.equal(
    await ofResponse({ input: "Hi", reasoning: { effort: "none" } }),
    await expected("Hi", { thinking: false }),
  );
  const long = [
    { role: "user", content: "a".repeat(2000) },
    { role: "assistant", content: "b" },
    ...messages,
  ];
  assert.equal(await ofResponse({ input: long, truncation: "auto" }), await expected(messages));

  const begun = [...messages, { role: "assistant", content: "Monday," }];
  const marked = [...messages, { ...begun[1], prefix: true }];
  const continued = await expected(marked);
  const flags = { continue_final_message: true, add_generation_prompt: false };
  assert.deepEqual(
    [
      await ofChat({ messages: marked }),
      await ofChat({ messages: begun, ...flags }),
      await ofResponse({ input: marked }),
    ],
    [continued, continued, continued],
  );
  assert.equal(await ofChat({ messages: begun }), await expected(begun));
  assert.notEqual(await expected(begun), continued);

  for (const [suffix, own] of [
    ["c", { prompt: "a", suffix: "c" }],
    ["", { prompt: "a" }],
  ]) {
    const { choices } = await client.completions.create({
      prompt: "a",
      suffix,
      max_tokens: 1,
      temperature: 0,
      logprobs: 0,
    });
    assert.equal(choices[0].logprobs.token_logprobs[0], await expected(own));
  }
});

test("errors name the fields of the API that was called, and say what needs state", async (t) => {
  const plain = await using(t, tinyFile({ metadata: { "tokenizer.chat_template": undefined } }), {
    threads: 1,
  });
  await assert.rejects(plain.chat.completions.create({ messages }), /send a prompt to \/v1\/completions/);
  const json = { type: "json_object" };
  const chat = (body) => client.chat.completions.create({ messages, ...body });
  const respond = (body) => client.responses.create({ input: "Hi", ...body });
  for (const [create, body, message] of [
    [chat, { max_tokens: 0 }, /max_tokens must/],
    [chat, { max_completion_tokens: 0 }, /max_completion_tokens must/],
    [chat, { logit_bias: { 99999: 1 } }, /logit_bias: /],
    [chat, { ignore_eos: true, response_format: json }, /ignore_eos cannot go with response_format or tools/],
    [chat, { tool_choice: "required" }, /tool_choice must/],
    [chat, { messages: [{ ...messages[0], tool_call_id: "a" }] }, /messages\[0]: .* tool_call_id/],
    [chat, { messages: [{ ...messages[0], reasoning_content: "a" }] }, /reasoning_content or tool_calls/],
    [chat, { top_p: 'a \\" topP b' }, /top_p must .* not "a \\\\\\" topP b"/],
    [chat, { continue_final_message: true }, /last message to be the assistant's/],
    [chat, { add_generation_prompt: false }, /add_generation_prompt must be true, unless/],
    [respond, { max_output_tokens: 0 }, /max_output_tokens must/],
    [respond, { tools: [weather], max_tool_calls: 0 }, /max_tool_calls must/],
    [respond, { ignore_eos: true, text: { format: json } }, /cannot go with text\.format or tools/],
    [respond, { input: [] }, /input is missing or empty/],
    [respond, { input: [{ type: "web_search_call" }] }, /input\[0]: type must/],
    [
      respond,
      { input: [{ role: "user", content: [{ type: "input_file" }] }] },
      /input\[0]: .*not "input_file"/,
    ],
    [respond, { tools: [{ type: "web_search" }] }, /tools\[0]: .*not "web_search"/],
    [respond, { previous_response_id: "resp_1" }, /previous_response_id needs stored state/],
    [respond, { conversation: "conv_1" }, /conversation needs stored state/],
    [respond, { background: true }, /background needs stored state/],
    [respond, { input: [{ type: "item_reference", id: "msg_1" }] }, /store: false/],
  ])
    await assert.rejects(create(body), (error) => {
      assert.equal(error.status, 400);
      assert.match(error.message, message);
      // The package's own names are the only ones in camel case.
      assert.doesNotMatch(error.message.replace(/"(\\.|[^"])*"|providerOptions/g, ""), /[a-z][A-Z]/);
      return true;
    });
});

test("any value in any place of a request gets an answer or a 400", async () => {
  const call = { name: "weather", arguments: "{}" };
  const bodies = {
    responses: {
      instructions: "Hi",
      input: [
        { role: "user", content: [{ type: "input_text", text: "Hi" }] },
        { type: "reasoning", summary: [{ type: "summary_text", text: "Hm" }] },
        { type: "function_call", call_id: "a", ...call },
        { type: "function_call_output", call_id: "a", output: "Sun" },
      ],
      tools: [{ type: "function", name: "weather" }],
      tool_choice: "none",
      text: { format: { type: "json_schema", description: "Any", schema: { enum: [1] } } },
      reasoning: { effort: "none" },
      include: ["message.output_text.logprobs"],
    },
    "chat/completions": {
      messages: [
        { role: "assistant", tool_calls: [{ id: "a", function: call }] },
        ...messages,
        { role: "assistant", content: "A" },
      ],
      continue_final_message: true,
    },
    completions: { prompt: ["a"], suffix: "b" },
  };
  const VALUES = [null, true, -1, 1.5, "", "<s>", [], [[]], [null], {}, { type: {} }];
  /** Each copy of `value` that has one part replaced. */
  const variants = (value) => [
    ...VALUES,
    ...Object.entries(typeof value === "object" ? value : {}).flatMap(([key, inner]) =>
      variants(inner).map((changed) => Object.assign(structuredClone(value), { [key]: changed })),
    ),
  ];
  for (const [path, valid] of Object.entries(bodies)) {
    const limit = { [path === "responses" ? "max_output_tokens" : "max_tokens"]: 1 };
    const statusOf = async (variant) => {
      const body = JSON.stringify(variant?.constructor === Object ? { ...variant, ...limit } : variant);
      return (await model.fetch(`/v1/${path}`, { method: "POST", body })).status;
    };
    assert.equal(await statusOf(valid), 200);
    for (const variant of variants(valid))
      assert.ok([200, 400].includes(await statusOf(variant)), JSON.stringify(variant));
  }
});
