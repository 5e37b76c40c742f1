// A session of Chrome's Prompt API. Unlike `Model.session`, it forgets the turns that no longer fit, as that
// API specifies.

import { snapshot, textOf, withBlobs } from "../client/content.js";
import type { Stream } from "../client/requests.js";
import { toJsonSchema } from "../client/schemas.js";
import { createStream, forward } from "../client/stream.js";
import { endTurn, withoutPrefix } from "../client/turn.js";
import type {
  ContentPart,
  GenerateOptions,
  JsonSchema,
  Message,
  Model,
  Reply,
  StandardSchema,
} from "../client/types.js";
import { invalidArgument, splitOptions } from "../rpc/arguments.js";
import { MinnowError, messageOf } from "../rpc/errors.js";
import { dropOldest, splitMessages } from "../rpc/history.js";
import { TurnQueue, whenAborted, withAnySignal } from "../rpc/signals.js";
import { toRustRegex } from "./regexp.js";

export interface PromptMessage {
  role: "system" | "user" | "assistant";
  content: string | readonly { type: string; value: unknown }[];
  prefix?: boolean;
}

export type Prompt = string | readonly PromptMessage[];

export interface PromptOptions {
  responseConstraint?: Exclude<JsonSchema, boolean> | StandardSchema | RegExp;
  /** By default the constraint is also described in the prompt. `true` leaves it out. */
  omitResponseConstraintInput?: boolean;
  signal?: AbortSignal;
}

export type SamplingMode = "most-predictable" | "predictable" | "balanced" | "creative" | "most-creative";

/** A session's sampling parameters. One that `options` lacks takes the model's default. */
export interface SessionSampling {
  mode: SamplingMode;
  options: Pick<GenerateOptions, "temperature" | "topK">;
}

/**
 * What `params()` reports. It answers with no model loaded, so it repeats the engine's sampling defaults.
 * They are never sent with a request, and tests/node/consistency.test.js checks that they agree.
 */
export const PARAMS = { defaultTopK: 40, maxTopK: 128, defaultTemperature: 0.7, maxTemperature: 2 };

function ensureSchema(constraint: unknown): void {
  try {
    if (Object(constraint) !== constraint)
      throw new Error("responseConstraint must be a JSON Schema or a RegExp");
    toJsonSchema(constraint, "responseConstraint");
  } catch (cause) {
    throw new TypeError(messageOf(cause), { cause });
  }
}

export function unsupported(what: string): DOMException {
  return new DOMException(`Minnow does not support ${what}`, "NotSupportedError");
}

function toMessages(
  model: Model,
  prompt: Prompt,
  { responseConstraint, omitResponseConstraintInput }: PromptOptions = {},
): Message[] {
  const given: Prompt = typeof prompt === "string" ? [{ role: "user", content: prompt }] : prompt;
  if (!Array.isArray(given)) throw invalidArgument("a prompt must be a string or a list of messages");
  const messages = given.map(({ role, content, prefix }: PromptMessage, index): Message => {
    if (prefix && (role !== "assistant" || index < given.length - 1))
      throw new DOMException(
        "only the last message can be a prefix, and only the assistant's",
        "SyntaxError",
      );
    const parts = Array.isArray(content) ? content : [{ type: "text", value: content }];
    const other = parts.find(
      ({ type }) => type !== "text" && (role !== "user" || !model.info.inputs.includes(type)),
    );
    if (other) throw unsupported(`input of the type "${other.type}" in this message to this model`);
    const toPart = ({ type, value }: (typeof parts)[number]): ContentPart =>
      type === "image" ? snapshot({ type, image: value }) : { type: "text", text: `${value}` };
    return {
      role,
      content: parts.some(({ type }) => type === "image")
        ? parts.map(toPart)
        : parts.map(({ value }) => value).join(""),
      ...(prefix && { prefix: true }),
    };
  });
  const last = messages.findLast(({ prefix }) => !prefix);
  // The runtime shows a schema itself.
  if (last && responseConstraint instanceof RegExp && !omitResponseConstraintInput) {
    const text = `\n\nThe answer must match this regular expression: ${responseConstraint.source}`;
    last.content =
      typeof last.content === "string" ? last.content + text : [...last.content, { type: "text", text }];
  }
  return messages;
}

function toConstraintOptions({
  responseConstraint: constraint,
  omitResponseConstraintInput,
}: PromptOptions = {}): GenerateOptions {
  if (constraint === undefined) return {};
  if (!(constraint instanceof RegExp)) {
    ensureSchema(constraint);
    return { schema: constraint, showSchema: !omitResponseConstraintInput };
  }
  const regex = toRustRegex(constraint);
  if (regex === undefined)
    throw unsupported(`look-around, back-references, inner anchors or nested classes, as in ${constraint}`);
  return { regex };
}

/** Rethrows Minnow's errors under the names in the Prompt API's specification, which callers test for. */
function asDomException(error: unknown): never {
  if (!(error instanceof MinnowError)) throw error;
  if (error.code === "context-overflow") throw new DOMException(error.message, "QuotaExceededError");
  if (error.code !== "schema") throw error;
  throw new DOMException(
    error.message,
    error.message.startsWith("the answer") ? "SyntaxError" : "NotSupportedError",
  );
}

export class PromptSession extends EventTarget {
  readonly temperature: number;
  readonly topK: number;
  readonly samplingMode: SamplingMode;
  oncontextoverflow: ((event: Event) => unknown) | null = null;
  onquotaoverflow: ((event: Event) => unknown) | null = null;
  readonly #model: Model;
  readonly #sampling: SessionSampling;
  readonly #destroyed = new AbortController();
  #messages: readonly Message[] = [];
  #usage = 0;
  readonly #queue = new TurnQueue();

  /** Aborting `signal` destroys the session. */
  constructor(model: Model, sampling: SessionSampling, signal?: AbortSignal) {
    super();
    this.#model = model;
    this.#sampling = sampling;
    this.samplingMode = sampling.mode;
    this.temperature = sampling.options.temperature ?? PARAMS.defaultTemperature;
    this.topK = sampling.options.topK ?? PARAMS.defaultTopK;
    signal?.addEventListener("abort", () => this.#destroyed.abort(signal.reason), {
      signal: this.#destroyed.signal,
    });
    this.addEventListener("contextoverflow", (event) => this.oncontextoverflow?.(event));
    this.addEventListener("quotaoverflow", (event) => this.onquotaoverflow?.(event));
  }

  get contextUsage(): number {
    return this.#usage;
  }

  get contextWindow(): number {
    return this.#model.info.contextLength;
  }

  /** The earlier name of `contextUsage`. */
  get inputUsage(): number {
    return this.contextUsage;
  }

  /** The earlier name of `contextWindow`. */
  get inputQuota(): number {
    return this.contextWindow;
  }

  #enqueue<T>(signals: (AbortSignal | undefined)[], work: (signal: AbortSignal) => Promise<T>): Promise<T> {
    return this.#queue.run([...signals, this.#destroyed.signal], work);
  }

  /** If the chat template rejects the conversation, only the plain text is counted. */
  #count(messages: readonly Message[], options?: GenerateOptions): Promise<number> {
    const countPlainText = () =>
      this.#model.countTokens({ prompt: messages.map(({ content }) => textOf(content)).join("\n") });
    if (messages.length === 0) return Promise.resolve(0);
    return this.#model
      .countTokens(messages, options)
      .catch((error: unknown) =>
        error instanceof MinnowError && error.code === "template" ? countPlainText() : Promise.reject(error),
      );
  }

  async #generate(prompt: Prompt, options: PromptOptions | undefined, stream?: Stream): Promise<Reply> {
    const constraint = options?.responseConstraint;
    const added = toMessages(this.#model, prompt, options);
    const constraintOptions = toConstraintOptions(options);
    return this.#enqueue([splitOptions(options)[0], stream?.signal], async (signal) => {
      const messages = [...this.#messages, ...(await withBlobs(added))];
      const pieces = this.#model.stream(messages, {
        ...constraintOptions,
        ...this.#sampling.options,
        overflow: "drop-oldest",
        signal,
      });
      const reply = await forward(pieces, stream?.onText);
      // Otherwise the caller would parse half an answer.
      if (constraint && reply.finishReason === "length")
        throw new MinnowError("context-overflow", "the context was full before the answer was whole");
      const answered = endTurn(dropOldest(splitMessages(messages), reply.droppedMessages), {}, reply);
      // The token mask cannot enforce an anchor inside a repeated group, or a repeat of half a surrogate
      // pair.
      if (constraint instanceof RegExp && textOf(answered.at(-1)?.content ?? "").search(constraint) === -1)
        throw new DOMException(`the answer does not match ${constraint}`, "SyntaxError");
      // As the specification says, what no longer fits is gone from the session.
      this.#messages = answered;
      this.#usage = reply.usage.promptTokens + reply.usage.completionTokens;
      if (reply.droppedMessages)
        for (const type of ["contextoverflow", "quotaoverflow"]) this.dispatchEvent(new Event(type));
      return reply;
    }).catch(asDomException);
  }

  async prompt(prompt: Prompt, options?: PromptOptions): Promise<string> {
    return (await this.#generate(prompt, options)).text;
  }

  promptStreaming(prompt: Prompt, options?: PromptOptions): ReadableStream<string> & AsyncIterable<string> {
    return createStream((stream) => this.#generate(prompt, options, stream));
  }

  async append(prompt: Prompt, options?: Pick<PromptOptions, "signal">): Promise<undefined> {
    const added = withoutPrefix(toMessages(this.#model, prompt));
    await this.#enqueue([splitOptions(options)[0]], async (signal) => {
      const messages = [...this.#messages, ...(await withBlobs(added))];
      const alone = await this.#count(added, { signal });
      const together = await this.#count(messages, { signal });
      if (alone > this.contextWindow)
        throw new DOMException(
          `the input has ${alone} tokens, and the context ${this.contextWindow}`,
          "QuotaExceededError",
        );
      signal.throwIfAborted();
      this.#messages = messages;
      this.#usage = Math.min(together, this.contextWindow);
    }).catch(asDomException);
  }

  async measureContextUsage(prompt: Prompt, options?: PromptOptions): Promise<number> {
    const before = this.#messages;
    const added = toMessages(this.#model, prompt, options);
    const constraintOptions = toConstraintOptions(options);
    const measure = async () =>
      (await this.#count([...before, ...added], constraintOptions)) - (await this.#count(before));
    return withAnySignal([splitOptions(options)[0], this.#destroyed.signal], (signal) =>
      Promise.race([whenAborted(signal), measure()]),
    ).catch(asDomException);
  }

  /** The earlier name of `measureContextUsage`. */
  measureInputUsage(prompt: Prompt, options?: PromptOptions): Promise<number> {
    return this.measureContextUsage(prompt, options);
  }

  async clone(options?: Pick<PromptOptions, "signal">): Promise<PromptSession> {
    const [signal] = splitOptions(options);
    return this.#enqueue([signal], async () => {
      const clone = new PromptSession(this.#model, this.#sampling, signal);
      clone.#messages = this.#messages;
      clone.#usage = this.#usage;
      return clone;
    });
  }

  destroy(): undefined {
    this.#destroyed.abort(new DOMException("the session was destroyed", "AbortError"));
  }
}
