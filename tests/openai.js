// Conformance checks for the OpenAI-compatible API, shared by the tests of `minnow serve` and of `Model`.

import assert from "node:assert/strict";
import { recorded } from "./support.js";

const messages = [{ role: "user", content: [{ type: "text", text: "What is the capital of France?" }] }];
const ASK = { model: "any", messages, temperature: 0, max_tokens: 7 };
const city = {
  type: "object",
  properties: { city: { enum: ["Paris", "Lyon"] } },
  required: ["city"],
  additionalProperties: false,
};
export const tools = [{ type: "function", function: { name: "weather", parameters: city, strict: true } }];

export async function collect(stream) {
  const items = [];
  for await (const item of await stream) items.push(item);
  return items;
}

export async function assertCompletes({ chat, completions }) {
  const whole = await chat.completions.create({ ...ASK, logprobs: true, top_logprobs: 2 });
  const [{ message, logprobs, finish_reason }] = whole.choices;
  assert.deepEqual(
    [whole.object, whole.model, message.role, message.content, finish_reason],
    ["chat.completion", "any", "assistant", "The capital of France is Paris.", "length"],
  );
  assert.ok(Math.abs(whole.created - Date.now() / 1000) < 3600);
  assert.equal(Buffer.from(logprobs.content.flatMap(({ bytes }) => bytes)).toString(), message.content);
  for (const { top_logprobs, ...chosen } of logprobs.content)
    assert.deepEqual([top_logprobs.length, top_logprobs[0]], [2, chosen]);

  const chunks = await collect(
    chat.completions.create({ ...ASK, stream: true, stream_options: { include_usage: true } }),
  );
  const { usage, choices } = chunks.pop();
  assert.deepEqual(
    [
      chunks[0].choices[0].delta.role,
      chunks.map((chunk) => chunk.choices[0].delta.content ?? "").join(""),
      chunks.at(-1).choices[0].finish_reason,
      choices,
    ],
    ["assistant", message.content, "length", []],
  );
  assert.deepEqual(usage, { ...whole.usage, prompt_tokens_details: { cached_tokens: 32 } });
  assert.equal(usage.total_tokens, usage.prompt_tokens + logprobs.content.length);

  const counting = { model: "any", prompt: "1, 2, 3,", temperature: 0, max_tokens: 3 };
  const [text] = (await completions.create({ ...counting, logprobs: 1 })).choices;
  assert.deepEqual(
    [text.text, text.finish_reason, text.logprobs.tokens, text.logprobs.text_offset],
    [" 4,", "length", [" ", "4", ","], [0, 1, 2]],
  );
  const pieces = await collect(completions.create({ ...counting, stream: true }));
  assert.equal(pieces.map((piece) => piece.choices[0].text).join(""), text.text);

  const response_format = { type: "json_schema", json_schema: { name: "answer", schema: city } };
  const shaped = await chat.completions.create({ ...ASK, max_tokens: 30, response_format });
  assert.deepEqual(
    [JSON.parse(shaped.choices[0].message.content), shaped.choices[0].finish_reason],
    [{ city: "Paris" }, "stop"],
  );

  const calling = { ...ASK, max_tokens: 60, tools, tool_choice: "required", parallel_tool_calls: false };
  const [called] = (await chat.completions.create(calling)).choices;
  const [call, ...others] = called.message.tool_calls;
  assert.deepEqual(
    [call.function.name, Object.keys(JSON.parse(call.function.arguments)), others, called.message.content],
    ["weather", ["city"], [], null],
  );
  const parts = (await collect(chat.completions.create({ ...calling, stream: true }))).flatMap(
    (chunk) => chunk.choices[0].delta.tool_calls ?? [],
  );
  assert.deepEqual(
    [
      parts.flatMap((part) => part.function.name ?? []),
      JSON.parse(parts.map((part) => part.function.arguments).join("")),
    ],
    [["weather"], JSON.parse(call.function.arguments)],
  );
  const answered = [...messages, called.message, { role: "tool", tool_call_id: call.id, content: "Sunny" }];
  assert.ok(
    (await chat.completions.create({ ...ASK, messages: answered, tools, tool_choice: "none" })).choices[0]
      .message.content,
  );

  for (const [change, cause] of [
    [{ n: 2 }, /n must be 1/],
    [{ top_p: 7 }, /top_p must be a number from 0 to 1/],
    [{ maxTokens: 7 }, /did you mean max_tokens/],
    [{ messages: [] }, /messages is empty/],
    [
      { messages: [{ role: "user", content: [{ type: "input_audio" }] }] },
      /messages\[0\].*"image_url", not "input_audio"/,
    ],
    [{ response_format: { type: "json_schema" } }, /json_schema\.schema/],
    [{ messages: [{ role: "user", content: "word ".repeat(5000) }] }, /context/],
  ])
    for (const stream of [false, true])
      await assert.rejects(chat.completions.create({ ...ASK, ...change, stream }), cause);
}

export async function assertEmbeds({ embeddings }) {
  const input = ["A cat sat.", "A kitten rested.", "Taxes are due."];
  const { data, usage } = await embeddings.create({ model: "any", input });
  const likeness = data.map(({ embedding }) =>
    embedding.reduce((sum, value, at) => sum + value * data[0].embedding[at], 0),
  );
  assert.ok(Math.abs(likeness[0] - 1) < 1e-5 && likeness[1] > likeness[2] + 0.3, `${likeness}`);
  assert.deepEqual([data.map(({ index }) => index), usage.prompt_tokens], [[0, 1, 2], 18]);
  const [packed] = (await embeddings.create({ model: "any", input: input[1], encoding_format: "base64" }))
    .data;
  assert.deepEqual(
    [...new Float32Array(Uint8Array.from(Buffer.from(packed.embedding, "base64")).buffer)],
    data[1].embedding,
  );
  const [short] = (await embeddings.create({ model: "any", input: input[1], dimensions: 64 })).data;
  const start = data[1].embedding.slice(0, 64);
  assert.equal(short.embedding.length, 64);
  assert.ok(short.embedding.every((value, at) => Math.abs(value - start[at] / Math.hypot(...start)) < 1e-6));
  await assert.rejects(embeddings.create({ model: "any", input, dimensions: 385 }), /the model's 384/);
  await assert.rejects(embeddings.create({ model: "any", input: [] }), /input must be/);
}

/** For ms-marco-MiniLM-L6-v2, against the scores of sentence-transformers. */
export async function assertReranks(fetch, origin) {
  const { query, documents, scores } = recorded("search.json");
  const post = async (body) => {
    const headers = { "content-type": "application/json" };
    const response = await fetch(`${origin}/v1/rerank`, {
      method: "POST",
      headers,
      body: JSON.stringify(body),
    });
    return { status: response.status, ...(await response.json()) };
  };
  const { results, ...rest } = await post({ model: "any", query, documents: documents.slice(0, 3) });
  assert.deepEqual(rest, {
    status: 200,
    object: "list",
    model: "any",
    usage: { prompt_tokens: 67, total_tokens: 67 },
  });
  assert.deepEqual(
    results.map(({ index }) => index),
    [1, 2, 0],
  );
  assert.ok(results.every(({ index, relevance_score }) => Math.abs(relevance_score - scores[index]) <= 0.05));
  const objects = documents.slice(0, 3).map((text) => ({ text }));
  const best = await post({ query, documents: objects, top_n: 1, return_documents: true });
  assert.deepEqual(best.results, [{ ...results[0], document: objects[1] }]);
  const bad = [
    [{ documents }, /query is missing/],
    [{ query, documents: [] }, /documents must be/],
    [{ query, documents, top_k: 1 }, /unknown field "top_k"/],
    [{ query, documents: ["a", "fish ".repeat(600)] }, /documents\[1]: .*truncate: true/],
  ];
  for (const [body, cause] of bad) {
    const { status, error } = await post(body);
    assert.deepEqual([status, cause.test(error.message)], [400, true], error.message);
  }
}
