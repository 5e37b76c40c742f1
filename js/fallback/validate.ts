// A JSON Schema validator (draft 2020-12) for a server's answers. The device's validator is in the grammar
// module, but a page falls back to a server exactly when wasm may not load.

import { MinnowError } from "../rpc/errors.js";

type Fields = Record<string, unknown>;

/** Keywords that depend on a schema's location, or on what sibling keywords have evaluated. */
const UNCHECKABLE = [
  "$anchor",
  "$dynamicAnchor",
  "$dynamicRef",
  "$vocabulary",
  "unevaluatedItems",
  "unevaluatedProperties",
];
const SUBSCHEMA_KEYWORDS = [
  "not",
  "if",
  "then",
  "else",
  "items",
  "additionalItems",
  "contains",
  "additionalProperties",
  "propertyNames",
  "allOf",
  "anyOf",
  "oneOf",
  "prefixItems",
];
const SCHEMA_MAP_KEYWORDS = [
  "properties",
  "patternProperties",
  "dependentSchemas",
  "dependencies",
  "$defs",
  "definitions",
];

const DATE = /\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])/.source;
const TIME = /([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)/.source;
const HOST = /[a-z\d]([a-z\d-]{0,61}[a-z\d])?(\.[a-z\d]([a-z\d-]{0,61}[a-z\d])?)*/.source;
const OCTET = /(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)/.source;
const matchesFully = (source: string) => (text: string) => new RegExp(`^(${source})$`, "i").test(text);
const isRealDay = (text: string) => new Date(text.slice(0, 10)).getUTCDate() === Number(text.slice(8, 10));

/** The common formats. Any other is only an annotation, as the standard says. */
const FORMATS: Record<string, (text: string) => boolean> = {
  date: (text) => matchesFully(DATE)(text) && isRealDay(text),
  time: matchesFully(TIME),
  "date-time": (text) => matchesFully(`${DATE}T${TIME}`)(text) && isRealDay(text),
  duration: matchesFully(/P(?=.)(\d+W|(\d+Y)?(\d+M)?(\d+D)?(T(?=.)(\d+H)?(\d+M)?(\d+S)?)?)/.source),
  email: matchesFully(`[^\\s@]+@(${HOST}|\\[.+\\])`),
  hostname: matchesFully(HOST),
  ipv4: matchesFully(`${OCTET}(\\.${OCTET}){3}`),
  ipv6: (text) => /^[\da-f:.]+$/i.test(text) && parsesAsUrl(`ws://[${text}]`),
  uri: matchesFully(/[a-z][a-z\d+.-]*:([\w~:/?#[\]@!$&'()*+,;=.-]|%[\da-f]{2})*/.source),
  uuid: matchesFully(/[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}/.source),
};

/** Not `URL.canParse`, which needs Safari 17. */
function parsesAsUrl(text: string): boolean {
  try {
    return Boolean(new URL(text));
  } catch {
    return false;
  }
}

export function isFields(value: unknown): value is Fields {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

function isEqual(first: unknown, second: unknown): boolean {
  if (typeof first !== "object" || typeof second !== "object" || !first || !second) return first === second;
  const keys = Object.keys(first);
  const matches = (key: string) =>
    Object.hasOwn(second, key) && isEqual((first as Fields)[key], (second as Fields)[key]);
  return (
    Array.isArray(first) === Array.isArray(second) &&
    keys.length === Object.keys(second).length &&
    keys.every(matches)
  );
}

function hasType(value: unknown, type: unknown): boolean {
  if (type === "integer") return Number.isInteger(value);
  return type === (value === null ? "null" : Array.isArray(value) ? "array" : typeof value);
}

/** In decimal, since 0.3 / 0.1 is not 3 in binary. */
function isMultiple(value: number, step: number): boolean {
  const toDecimal = (number: number) => {
    const [mantissa = "", exponent] = number.toExponential().split("e");
    return {
      digits: BigInt(mantissa.replace(".", "")),
      exponent: Number(exponent) - (mantissa.split(".")[1]?.length ?? 0),
    };
  };
  const both = [value, step].map(toDecimal);
  const least = Math.min(...both.map(({ exponent }) => exponent));
  const [dividend = 0n, divisor = 0n] = both.map(
    ({ digits, exponent }) => digits * 10n ** BigInt(exponent - least),
  );
  return divisor !== 0n && dividend % divisor === 0n;
}

function compilePattern(source: string): RegExp {
  try {
    return new RegExp(source, "u");
  } catch {
    // Escapes such as `\_` are errors only with that flag.
    return new RegExp(source);
  }
}

function resolveReference(root: unknown, reference: unknown): unknown {
  if (typeof reference !== "string" || !/^#(\/|$)/.test(reference)) return undefined;
  const keys = decodeURIComponent(reference).split("/").slice(1);
  return keys.reduce(
    (at: unknown, key) => (at as Fields | undefined)?.[key.replaceAll("~1", "/").replaceAll("~0", "~")],
    root,
  );
}

/** Throws a `schema` error that names what `findMismatch` could not check. Call it before the request is sent. */
export function ensureCheckable(root: unknown): void {
  const schemas = new Set([root]);
  for (const schema of schemas) {
    if (!isFields(schema)) continue;
    const target = "$ref" in schema ? resolveReference(root, schema.$ref) : true;
    const unsupported =
      UNCHECKABLE.find((keyword) => keyword in schema) ??
      (schema !== root && "$id" in schema ? "$id" : target === undefined ? "$ref" : undefined);
    if (unsupported)
      throw new MinnowError("schema", `a server's answer cannot be checked against this ${unsupported}`);
    for (const pattern of [schema.pattern ?? [], Object.keys(schema.patternProperties ?? {})].flat()) {
      try {
        compilePattern(`${pattern}`);
      } catch {
        throw new MinnowError("schema", `a server's answer cannot be checked against the pattern ${pattern}`);
      }
    }
    const named = SCHEMA_MAP_KEYWORDS.flatMap((keyword) => Object.values(schema[keyword] ?? {}));
    for (const inner of [target, ...SUBSCHEMA_KEYWORDS.flatMap((keyword) => schema[keyword]), ...named])
      schemas.add(inner);
  }
}

/** Pairs of a keyword and a test of whether the value satisfies it. */
type Rules = [keyword: string, holds: (limit: never) => boolean][];

function rulesFor(value: unknown, fits: (schema: unknown, value: unknown) => boolean, schema: Fields): Rules {
  const matching = (choices: unknown[]) => choices.filter((choice) => fits(choice, value)).length;
  const rules: Rules = [
    ["type", (types: unknown) => [types].flat().some((type) => hasType(value, type))],
    ["const", (only: unknown) => isEqual(only, value)],
    ["enum", (choices: unknown[]) => choices.some((choice) => isEqual(choice, value))],
    ["anyOf", (choices: unknown[]) => matching(choices) > 0],
    ["oneOf", (choices: unknown[]) => matching(choices) === 1],
    ["not", (other: unknown) => !fits(other, value)],
  ];
  const bounded = (least: string, most: string, size: number): Rules => [
    [least, (limit: number) => size >= limit],
    [most, (limit: number) => size <= limit],
  ];
  if (typeof value === "number") {
    rules.push(
      ...bounded("minimum", "maximum", value),
      ["exclusiveMinimum", (limit: number) => value > limit],
      ["exclusiveMaximum", (limit: number) => value < limit],
      ["multipleOf", (step: number) => Number.isFinite(value) && isMultiple(value, step)],
    );
  } else if (typeof value === "string") {
    rules.push(
      ...bounded("minLength", "maxLength", [...value].length),
      ["pattern", (source: string) => compilePattern(source).test(value)],
      ["format", (name: string) => !Object.hasOwn(FORMATS, name) || FORMATS[name]?.(value) === true],
    );
  } else if (Array.isArray(value)) {
    const { minContains = 1, maxContains = Number.POSITIVE_INFINITY } = schema as Record<string, number>;
    const isUnique = (item: unknown, index: number) =>
      value.findIndex((other) => isEqual(item, other)) === index;
    const contains = (wanted: unknown) => {
      const count = value.filter((item) => fits(wanted, item)).length;
      return count >= minContains && count <= maxContains;
    };
    rules.push(
      ...bounded("minItems", "maxItems", value.length),
      ["uniqueItems", (isWanted: boolean) => !isWanted || value.every(isUnique)],
      ["contains", contains],
    );
  } else if (isFields(value)) {
    const has = (name: string) => Object.hasOwn(value, name);
    const dependents = (all: Fields) =>
      Object.entries(all).every(
        ([name, needed]) => !has(name) || (Array.isArray(needed) ? needed.every(has) : fits(needed, value)),
      );
    rules.push(
      ...bounded("minProperties", "maxProperties", Object.keys(value).length),
      ["required", (names: string[]) => names.every(has)],
      ["propertyNames", (names: unknown) => Object.keys(value).every((name) => fits(names, name))],
      ["dependentRequired", dependents],
      ["dependentSchemas", dependents],
      ["dependencies", dependents],
    );
  }
  return rules;
}

/** The schemas that each item or property of a value must fit. */
function partsOf(value: unknown, schema: Fields): [key: string | number, schemas: unknown[]][] {
  if (Array.isArray(value)) {
    // Before 2020, a list in `items` had the place of `prefixItems`.
    const [first, rest] = Array.isArray(schema.items)
      ? [schema.items, schema.additionalItems]
      : [schema.prefixItems, schema.items];
    return value.map((_, index) => [index, [(first as unknown[] | undefined)?.[index] ?? rest]]);
  }
  const properties = (schema.properties ?? {}) as Fields;
  return Object.keys(isFields(value) ? value : {}).map((name) => {
    const patterned = Object.entries(schema.patternProperties ?? {}).filter(([source]) =>
      compilePattern(source).test(name),
    );
    const own = [
      ...(Object.hasOwn(properties, name) ? [properties[name]] : []),
      ...patterned.map(([, inner]) => inner),
    ];
    return [name, own.length > 0 ? own : [schema.additionalProperties]];
  });
}

/** Describes the first place where a value violates a schema, if there is one. */
export function findMismatch(root: unknown, answer: unknown): string | undefined {
  const fits = (schema: unknown, value: unknown) => check(schema, value, "") === undefined;

  function check(schema: unknown, value: unknown, path: string): string | undefined {
    const place = path || "the whole";
    if (!isFields(schema)) return schema === false ? `${place} is not allowed` : undefined;
    const broken = rulesFor(value, fits, schema).find(
      ([keyword, holds]) => keyword in schema && !holds(schema[keyword] as never),
    );
    if (broken) return `${place} breaks "${broken[0]}"`;
    const branch = "if" in schema ? schema[fits(schema.if, value) ? "then" : "else"] : undefined;
    const also = [resolveReference(root, schema.$ref), branch, ...((schema.allOf ?? []) as unknown[])];
    const inner = [
      ...also.map((other) => [other, value, path] as const),
      ...partsOf(value, schema).flatMap(([key, schemas]) =>
        schemas.map((other) => [other, (value as Fields)[key], `${path}/${key}`] as const),
      ),
    ];
    for (const part of inner) {
      const mismatch = check(...part);
      if (mismatch) return mismatch;
    }
    return undefined;
  }

  try {
    return check(root, answer, "");
  } catch (cause) {
    // For example a `$ref` cycle, or a `required` that is not a list.
    throw new MinnowError("schema", "the schema is not valid, so the server's answer cannot be checked", {
      cause,
    });
  }
}
