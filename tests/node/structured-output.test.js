// What zod and pydantic write, sampled from a tiny model's noise, and judged by zod and Ajv.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import Ajv from "ajv/dist/2020.js";
import addFormats from "ajv-formats";
import { load } from "minnow-llm";
import { z } from "zod";
import { tinyFile } from "../gguf.js";
import "./support.js";

const ajv = addFormats(new Ajv({ strict: false, logger: false, multipleOfPrecision: 9 }));
const model = await load(tinyFile(), { threads: 1, contextLength: 1024 });
after(model.dispose);

/** The model has a token for each byte. These make it close what it opens, after a few characters. */
const BIASES = { '"': 6, ",": 5, "]": 4.5, "}": 4, "@": 3, ".": 2, ":": 2 };
const logitBias = new Map(Object.entries(BIASES).map(([text, bias]) => [3 + text.charCodeAt(0), bias]));
const NOISE = { logitBias, temperature: 1, topK: 0, topP: 1, maxTokens: 900, showSchema: false };

/** Samples a few answers, none of which may fail. */
async function sample(schema, count = 4) {
  const replies = await Promise.all(
    Array.from({ length: count }, (_, seed) => model.generate("Hi", { ...NOISE, schema, seed })),
  );
  const texts = replies.filter((reply) => "json" in reply).map(({ text }) => text);
  assert.ok(texts.length >= count / 2, `few answers ended: ${replies[0].text}`);
  return texts.map((text) => JSON.parse(text));
}

/** Whether the model could write exactly this value. */
function allows(schema, value) {
  const messages = [
    { role: "user", content: "Hi" },
    { role: "assistant", content: JSON.stringify(value), prefix: true },
  ];
  const options = { schema, showSchema: false, tokenHealing: false, maxTokens: 1, logitBias: { 2: 100 } };
  return model.generate(messages, options).then(
    (reply) => "json" in reply,
    (error) => (/prefix does not fit/.test(error.message) ? false : Promise.reject(error)),
  );
}

const Tree = z.object({
  leaf: z.boolean(),
  get children() {
    return z.array(Tree).max(1);
  },
});

/** Each has a value that the grammar must allow. */
const ZOD = [
  [z.record(z.string(), z.number()), { b: 1.5, 'a"é': -2 }],
  [z.record(z.enum(["a", "b"]), z.boolean()), { a: true, b: false }],
  [z.partialRecord(z.enum(["a", "b"]), z.null()), { b: null }],
  [z.record(z.string().regex(/^x\d+$/), z.int()), { x12: 3 }],
  [z.looseRecord(z.string().regex(/^a/), z.null()), { ab: null, c: 1 }],
  [z.string().startsWith("a.").endsWith(",").includes("@"), 'a."b@c,'],
  [z.string().lowercase().min(2), "é\n1"],
  [z.string().regex(/^(?=.*[A-Z])(?=.*\d)(?!.*,)[!-~]{4,8}$/), "ab1C"],
  [z.base64(), "YQ=="],
  [z.base64url(), "YQ"],
  [z.e164(), "+4712345678"],
  [z.iso.duration(), "P1Y2DT3S"],
  [z.iso.datetime({ offset: true }), "2024-02-29T10:00:00+01:00"],
  [z.iso.time(), "23:59"],
  [z.email(), "a.b+c@example.org"],
  [z.url(), "https://user@example.org:8080/a%20b?c=d#e"],
  [z.hostname(), "a-b.example.org"],
  [z.uuidv4(), "123e4567-e89b-42d3-a456-426614174000"],
  [z.ipv6(), "2001:db8::1"],
  [z.cidrv4(), "10.0.0.0/8"],
  [z.mac(), "00:1a:2b:3c:4d:5e"],
  [z.emoji(), "🐟"],
  [z.ulid(), "01ARZ3NDEKTSV4RRFFQ69G5FAV"],
  [z.templateLiteral(["id-", z.int()]), "id--4"],
  [z.number().positive().lt(10).multipleOf(0.25), 9.75],
  [z.tuple([z.string(), z.int().optional()]), ["a"]],
  [z.object({ a: z.never().optional(), b: z.string().nullable() }), { b: null }],
  [z.looseObject({ a: z.null() }), { a: null, b: [1] }],
  [
    z
      .object({ a: z.null() })
      .meta({ id: "a" })
      .and(z.object({ b: z.null() })),
    { a: null, b: null },
  ],
  [z.xor([z.string().max(3), z.string().min(2)]), "abcd"],
  [z.discriminatedUnion("is", [z.object({ is: z.literal(1) }), z.object({ is: z.literal(2) })]), { is: 2 }],
  [Tree, { leaf: false, children: [{ leaf: true, children: [] }] }],
  [z.json(), { a: [1, { b: null }] }],
];

test("what zod writes is enforced", async () => {
  for (const [schema, example] of ZOD) {
    const label = JSON.stringify(example);
    assert.ok(await allows(schema, example), label);
    // As plain JSON Schema, so that zod is a judge and not a part of the request.
    for (const value of await sample(z.toJSONSchema(schema, { io: "input" })))
      assert.ok(schema.safeParse(value).success, `${label}: ${JSON.stringify(value)}`);
  }
});

const object = (properties, more) => ({ type: "object", properties, ...more });
const set = (items, more) => ({ type: "array", items, uniqueItems: true, ...more });
const text = { type: "string" };
const digit = { type: "integer", minimum: 0, maximum: 9 };

/** Each has a value that the grammar must allow, and perhaps one that it must not. */
const PLAIN = [
  // pydantic's set[str], set[Literal], set[int], UUID4, Path and Decimal.
  [set(text, { minItems: 3 }), ["b", "a", ""]],
  [set({ enum: ["red", "green", "grey"] }, { minItems: 2 }), ["grey", "red"]],
  [set({ type: "integer", minimum: 9, maximum: 12 }, { minItems: 4 }), [12, 9, 10, 11]],
  [
    { ...text, format: "uuid4" },
    "123e4567-e89b-42d3-a456-426614174000",
    "123e4567-e89b-12d3-a456-426614174000",
  ],
  [{ ...text, format: "path" }, "C:\\a b"],
  [{ ...text, pattern: "^(?!^[-+.]*$)[+-]?0*\\d*\\.?\\d*$" }, "-1.5", "-."],
  [{ type: "object", additionalProperties: digit, minProperties: 3 }, { c: 1, b: 1, a: 1 }, { a: 1 }],
  [
    object({ a: digit, b: digit, c: digit }, { minProperties: 2, maxProperties: 2 }),
    { a: 1, c: 1 },
    { b: 1 },
  ],
  [object({ a: digit }), { a: 1 }, { a: 1, invented: 1 }],
  [object({ a: digit }, { additionalProperties: true }), { a: 1, invented: 1 }],
  [{ allOf: [object({ a: digit }), object({ b: digit })] }, { a: 1, b: 2 }, { c: 1 }],
  [{ ...digit, not: { enum: [0, 1, 2, 4, 5, 6, 7] } }, 3, 4],
  [{ ...text, not: { pattern: "^[^a]" } }, "ab", "ba"],
  [
    object({ a: digit, b: digit }, { oneOf: [{ required: ["a"] }, { required: ["b"] }] }),
    { b: 1 },
    { a: 1, b: 1 },
  ],
  [object({ a: digit, b: digit }, { dependentRequired: { b: ["a"] } }), { a: 1 }, { b: 1 }],
  [
    object(
      { kind: { enum: ["n", "s"] }, value: {} },
      {
        required: ["kind", "value"],
        if: object({ kind: { const: "n" } }),
        // biome-ignore lint/suspicious/noThenProperty: it is JSON Schema's keyword
        then: object({ value: digit }),
        else: object({ value: text }),
      },
    ),
    { kind: "s", value: "" },
    { kind: "s", value: 1 },
  ],
  [{ type: "array", items: digit, contains: { const: 7 } }, [7, 1], [1]],
  [{ type: "object", patternProperties: { a: digit, b: { minimum: 8 } } }, { ab: 9 }, { ab: 7 }],
  [
    { $id: "https://example.org/a/b", $ref: "../c#d", $defs: { c: { $id: "/c", $anchor: "d", ...digit } } },
    1,
    10,
  ],
  ...[
    ["date", "2000-02-29", "1900-02-29"],
    ["time", "23:59:59Z", "10:00:60Z"],
    ["email", "a@b.c", "a@b"],
    ["hostname", "a.b", `${"a.".repeat(127)}b`],
    ["ipv6", "1:2::7:8", "1::2::3"],
    ["uri", "mailto:a@b.c", "a:"],
    ["uri-reference", "../a?b", "a b"],
    ["uri-template", "/a{?b,c}", "/a{"],
    ["json-pointer", "/a~1b", "/~2"],
    ["regex", "^(a|[b-]+)\\d{2}$", "(a"],
  ].map(([format, ...examples]) => [{ ...text, format }, ...examples]),
];

test("sets, conditions, negations and formats are enforced while decoding", async () => {
  for (const [schema, allowed, banned] of PLAIN) {
    const label = JSON.stringify(schema);
    assert.ok(await allows(schema, allowed), label);
    if (banned !== undefined) assert.equal(await allows(schema, banned), false, label);
    for (const value of await sample(schema))
      assert.ok(ajv.validate(schema, value), `${label}: ${JSON.stringify(value)}`);
  }
});

/** A seeded random schema, of keywords that interact. */
function randomSchema(seed) {
  let state = seed;
  const below = (count) => {
    state = (Math.imul(state, 1103515245) + 12345) >>> 0;
    return (state >>> 16) % count;
  };
  const pick = (...choices) => choices[below(choices.length)];
  const schema = (depth) => {
    const inner = () => schema(depth - 1);
    const leaves = [
      () => ({ type: pick("integer", "number", "string", "array", "object", ["null", "boolean"]) }),
      () => ({
        [pick("minimum", "exclusiveMaximum", "minLength", "maxLength", "minItems", "maxProperties")]:
          below(3),
      }),
      () => ({ enum: [pick(1, "a", null), pick(2.5, [], { a: 1 })] }),
      () => ({ required: [pick("a", "b")] }),
      () => pick({ pattern: "^a" }, { uniqueItems: true }, { multipleOf: 2 }),
    ];
    const applicators = [
      () => ({ [pick("allOf", "anyOf", "oneOf")]: [inner(), inner()] }),
      () => ({ [pick("not", "items", "contains", "additionalProperties", "propertyNames")]: inner() }),
      () => ({ if: inner(), [pick("then", "else")]: inner() }),
      () => ({
        [pick("properties", "patternProperties", "dependentSchemas")]: { [pick("a", "b")]: inner() },
      }),
    ];
    return {
      ...pick(...leaves)(),
      ...(depth > 0 && { ...pick(...applicators)(), ...pick(...applicators)() }),
    };
  };
  return schema(2);
}

test("an answer to a random schema passes Ajv, and few fail their own validation", async (t) => {
  const counts = { valid: 0, failed: 0, unsatisfiable: 0, unfinished: 0 };
  for (let seed = 0; seed < 150; seed++) {
    const schema = randomSchema(seed);
    const reply = await model
      .generate("Hi", { ...NOISE, maxTokens: 100, schema, seed })
      .catch((error) => error);
    const label = `${JSON.stringify(schema)}: ${reply.message ?? reply.text}`;
    if (reply instanceof Error) {
      assert.match(reply.message, /^(no value fits|the answer does not fit)/, label);
      counts[reply.message.startsWith("no") ? "unsatisfiable" : "failed"]++;
    } else {
      assert.ok(!("json" in reply) || ajv.validate(schema, reply.json), label);
      counts["json" in reply ? "valid" : "unfinished"]++;
    }
  }
  t.diagnostic(JSON.stringify(counts));
  assert.ok(counts.valid > 100 && counts.failed < 10, JSON.stringify(counts));
});

test("an object may have 1,000 properties", async () => {
  const names = Array.from({ length: 1000 }, (_, index) => `p${index}`);
  const properties = Object.fromEntries(names.map((name) => [name, digit]));
  assert.ok(await allows(object(properties), { p0: 1, p500: 2, p999: 3 }));
  assert.equal(await allows(object(properties, { required: names }), { p0: 1, p500: 2 }), false);
});

test("what a mask cannot express fails the request, with the tool and the path", async () => {
  const twins = object(
    { pair: set({ const: { a: 1 } }, { minItems: 2, maxItems: 2 }) },
    { required: ["pair"] },
  );
  await assert.rejects(model.generate("Hi", { schema: twins }), {
    code: "schema",
    message: 'the answer does not fit its schema at /pair: [{"a":1},{"a":1}] breaks "uniqueItems"',
  });
  const call = (parameters) =>
    model.generate("Hi", { tools: [{ name: "ok" }, { name: "f", parameters }], toolChoice: { name: "f" } });
  await assert.rejects(call(twins), { code: "schema", message: /^the call of f does not fit .* at \/pair:/ });
  await assert.rejects(call(object({ a: { items: { $ref: "#/b" } } })), {
    code: "schema",
    message: /^the tool f: "\$ref" in the schema at \/properties\/a\/items names #\/b/,
  });
});

test("the prompt shows as much of a schema as fits, unless showSchema is false", async () => {
  const schema = z.object({
    name: z.string().describe("The fish's\n name"),
    tags: z
      .array(z.enum(["new", "old"]))
      .max(2)
      .optional(),
    tree: Tree.nullable(),
    counts: z.record(z.string(), z.int().min(0)),
  });
  const shown = async (input, options) =>
    (await model.renderPrompt(input, { schema, ...options })).match(/Hi.*/s)[0];
  const plain = await shown("Hi", { schema: undefined });
  const withoutComments = `Hi

Answer in JSON of this form:
{
  "name": string,
  "tags"?: ["new" | "old", ...],
  "tree": {
    "leaf": boolean,
    "children": [__schema0, ...],
  } | null,
  "counts": {
    [key: string]: integer,
  },
}`;
  assert.equal(await shown("Hi"), plain.replace("Hi", withoutComments));
  assert.match(
    await shown("Hi", { schema: schema.omit({ tree: true }) }),
    /"name": string, \/\/ The fish's name\n.* \/\/ maxItems: 2\n.*\n.*integer, \/\/ minimum: 0\n/,
  );
  assert.equal(await shown("Hi", { showSchema: false }), plain);
  assert.equal(await shown({ prompt: "Hi" }), "Hi");
  // Showing it never takes the room that the reply needs.
  assert.doesNotMatch(await shown(`Hi${"a".repeat(750)}`), /JSON/);
  const { usage } = await model.generate("Hi", { schema, maxTokens: 1 });
  assert.equal(usage.promptTokens, await model.countTokens("Hi", { schema }));
});
