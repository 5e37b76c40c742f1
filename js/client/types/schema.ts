// Schemas, tools, and the options that constrain a reply.

export type JsonSchema = boolean | { readonly [keyword: string]: unknown };

/**
 * A schema from zod 4, ArkType, or any library that implements standardschema.dev with JSON Schema output.
 */
export interface StandardSchema {
  readonly "~standard": {
    readonly vendor: string;
    readonly jsonSchema: { input(options: { target: "draft-2020-12" }): Record<string, unknown> };
    readonly validate?: (value: unknown) => StandardResult | Promise<StandardResult>;
  };
}

export type StandardResult =
  | { readonly value: unknown; readonly issues?: undefined }
  | {
      readonly issues: readonly {
        readonly message: string;
        readonly path?: readonly (PropertyKey | { readonly key: PropertyKey })[] | undefined;
      }[];
    };

export interface ToolDefinition {
  name: string;
  description?: string;
  /** The schema of the arguments, which must describe an object. */
  parameters?: Exclude<JsonSchema, boolean> | StandardSchema;
}

/** A tool's definition, bare or wrapped as in OpenAI's requests. */
export type Tool = ToolDefinition | { type: "function"; function: ToolDefinition };

export interface ToolCall {
  id: string;
  name: string;
  arguments: unknown;
}

/** A streamed fragment of a tool call. */
export interface ToolCallPiece {
  /** The call's position among the reply's tool calls. */
  index: number;
  id: string;
  name: string;
  /** The next part of the arguments' JSON. */
  arguments: string;
}

export interface ConstraintOptions {
  /** Constrains the answer to JSON that matches this schema. */
  schema?: JsonSchema | StandardSchema;
  /** Constrains the whole answer to match this regular expression. */
  regex?: string;
  /** Constrains the answer to this grammar, in Lark's syntax. */
  grammar?: string;
  tools?: readonly Tool[];
  /** Default: `"auto"`. */
  toolChoice?:
    | "auto"
    | "none"
    | "required"
    | { name: string }
    | { type: "function"; function: { name: string } };
}
