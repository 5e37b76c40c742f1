// Asks a server for no invented keys, as the device does by its grammar.

import { isFields } from "./validate.js";

const SUBSCHEMA_KEYWORDS = ["items", "prefixItems", "anyOf", "oneOf", "additionalProperties"];
const SCHEMA_MAP_KEYWORDS = ["properties", "$defs", "definitions"];

/** These may give an object more properties than it lists beside them. */
const COMBINING_KEYWORDS = ["$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "dependencies"];

function isCombined(schema: unknown): boolean {
  if (typeof schema !== "object" || schema === null) return false;
  const combines = "properties" in schema && COMBINING_KEYWORDS.some((keyword) => keyword in schema);
  const { allOf } = schema as { allOf?: unknown };
  const joinsObjects = Array.isArray(allOf) && allOf.some((part) => part?.properties || part?.$ref);
  return combines || joinsObjects || Object.values(schema).some(isCombined);
}

function close(schema: unknown): unknown {
  if (Array.isArray(schema)) return schema.map(close);
  if (!isFields(schema)) return schema;
  const closed = { ...schema };
  for (const keyword of SUBSCHEMA_KEYWORDS) if (keyword in schema) closed[keyword] = close(schema[keyword]);
  for (const keyword of SCHEMA_MAP_KEYWORDS) {
    const named = schema[keyword];
    if (isFields(named))
      closed[keyword] = Object.fromEntries(
        Object.entries(named).map(([name, inner]) => [name, close(inner)]),
      );
  }
  const { properties, required } = schema;
  const listsAll =
    isFields(properties) &&
    [required ?? []].flat().every((name) => Object.hasOwn(properties, `${name}`)) &&
    !("minProperties" in schema || "propertyNames" in schema);
  return listsAll ? { ...closed, additionalProperties: closed.additionalProperties ?? false } : closed;
}

/**
 * Adds `additionalProperties: false` to each object that lists `properties`, which OpenAI's strict mode needs
 * too. A schema that builds an object from parts stays as it is, or each part would forbid the others'
 * properties.
 */
export function withClosedObjects(schema: unknown): unknown {
  return isCombined(schema) ? schema : close(schema);
}
