// Converts the schemas in a request to plain JSON Schema, for constrained decoding.
//
// A Standard Schema (standardschema.dev), such as zod's, supplies the JSON Schema that constrains the reply.
// It then validates the reply itself, since JSON Schema cannot express its refinements. Any other class
// instance is rejected: as JSON it would have only unknown keywords, and so allow anything.

import { invalidArgument } from "../rpc/arguments.js";
import { MinnowError, messageOf } from "../rpc/errors.js";
import type { JsonSchema, Reply, StandardSchema } from "./types.js";

type Standard = StandardSchema["~standard"];
type Fields = Record<string, unknown>;

/**
 * Validates a reply's `json` and tool calls against their Standard Schemas. Resolves to the reply, with
 * `json` replaced by the schema's output.
 */
export type ReplyCheck = <R extends Reply>(reply: R) => Promise<R>;

function isObject(value: unknown): value is Fields {
  return typeof value === "object" && value !== null;
}

/**
 * Checks the depth of the prototype chain, since a value from another frame has another `Object.prototype`.
 */
function isPlain(value: object): boolean {
  const prototype = Object.getPrototypeOf(value);
  return Array.isArray(value) || prototype === null || Object.getPrototypeOf(prototype) === null;
}

/** The output of `z.toJSONSchema` counts as plain JSON Schema, though it has a non-enumerable `~standard`. */
function standardOf(value: unknown): Standard | undefined {
  if (!(isObject(value) || typeof value === "function") || !("~standard" in value)) return undefined;
  const isJsonSchema = isPlain(value) && !Object.keys(value).includes("~standard");
  return isJsonSchema ? undefined : (value["~standard"] as Standard);
}

function ensurePlain(schema: unknown, name: string): void {
  const seen = new Set<unknown>([schema]);
  for (const value of seen) {
    if (typeof value === "function" || (isObject(value) && (!isPlain(value) || standardOf(value)))) {
      const what = `${value === schema ? "is" : "holds"} an instance of ${value.constructor?.name ?? "a class"}`;
      throw invalidArgument(
        `${name} must be a JSON Schema in plain data, or one whole Standard Schema, and it ${what}`,
      );
    }
    if (isObject(value)) for (const inner of Object.values(value)) seen.add(inner);
  }
}

/** `name` is the option's name, for error messages. */
export function toJsonSchema(schema: unknown, name: string): JsonSchema {
  const standard = standardOf(schema);
  if (!standard) {
    ensurePlain(schema, name);
    return schema as JsonSchema;
  }
  if (typeof standard.jsonSchema?.input !== "function")
    throw invalidArgument(
      `${name} is a schema of ${standard.vendor} that cannot give JSON Schema; convert it with that library, or update it`,
    );
  try {
    return standard.jsonSchema.input({ target: "draft-2020-12" });
  } catch (cause) {
    throw new MinnowError("schema", `${name} has no form in JSON Schema: ${messageOf(cause)}`, { cause });
  }
}

async function validate(standard: Standard | undefined, value: unknown, what: string): Promise<unknown> {
  if (!standard?.validate) return value;
  const result = await standard.validate(value);
  if (!result.issues) return result.value;
  const [{ message, path = [] } = { message: "it gave no reason" }] = result.issues;
  const place = path.map((part) => `/${String(typeof part === "object" ? part.key : part)}`).join("");
  throw new MinnowError("schema", `${what} does not fit its schema${place && ` at ${place}`}: ${message}`);
}

/**
 * Returns the options with plain JSON Schema in `schema` and `tools`, and a check for the reply. Malformed
 * values are left for the runtime to reject.
 */
export function resolveSchemas<T extends object>(options: T): [T, ReplyCheck] {
  const { schema, tools } = options as { schema?: unknown; tools?: unknown };
  const ofTools = new Map<unknown, Standard | undefined>();
  const resolveTool = (tool: unknown, index: number): unknown => {
    if (!isObject(tool)) return tool;
    if (isObject(tool.function)) return { ...tool, function: resolveTool(tool.function, index) };
    ofTools.set(tool.name, standardOf(tool.parameters));
    return { ...tool, parameters: toJsonSchema(tool.parameters, `tools[${index}].parameters`) };
  };
  const changes = {
    ...(schema != null && { schema: toJsonSchema(schema, "schema") }),
    ...(Array.isArray(tools) && { tools: tools.map(resolveTool) }),
  };
  const check: ReplyCheck = async (reply) => {
    // A call's arguments stay as the model wrote them, since they go back into the prompt.
    for (const call of reply.toolCalls ?? [])
      await validate(ofTools.get(call.name), call.arguments, `the call of ${call.name}`);
    return "json" in reply
      ? { ...reply, json: await validate(standardOf(schema), reply.json, "the answer") }
      : reply;
  };
  return [Object.keys(changes).length > 0 ? { ...options, ...changes } : options, check];
}
