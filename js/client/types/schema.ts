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
  /**
   * Whether a summary of `schema`, with its descriptions, is added to the last user message. Default: `true`.
   */
  showSchema?: boolean;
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
  /**
   * The reply ends with `"tool_calls"` after so many. Default: 16, or 1 if `toolChoice` names a tool or the
   * model's template has no format for calls.
   */
  maxToolCalls?: number;
}
