// minnow-llm/fallback: sends a request to the app's server when its policy says that the device is not enough.

import { invalid, splitOptions } from "./arguments.js";
import { ASYNC_DISPOSE } from "./dispose.js";
import { MinnowError } from "./errors.js";
import {
  causeOf,
  type FallbackCause,
  type FallbackPolicy,
  type FallbackServer,
  toPolicy,
  toServer,
} from "./fallback/policy.js";
import { deviceOnly } from "./fallback/request.js";
import { askServer } from "./fallback/server.js";
import { hasLoader } from "./lazy.js";
import { load } from "./load.js";
import { telemetry } from "./observer.js";
import { ensureListeners, type Stream } from "./requests.js";
import { resolveSchemas } from "./schemas.js";
import { withAnySignal } from "./signals.js";
import { inspect } from "./store.js";
import { createStream, forward } from "./stream.js";
import type { GenerateOptions, Input, LoadOptions, Model, ModelSource, Reply, ReplyStream } from "./types.js";

export type { FallbackCause, FallbackPolicy, FallbackServer };

export interface FallbackOptions extends LoadOptions {
  server: FallbackServer;
  when: FallbackPolicy;
}

/** A server's reply has no `tokens`, since they would be of another vocabulary. */
export type RoutedReply = Reply & ({ ranOn: "device" } | { ranOn: "server"; fallbackCause: FallbackCause });

export interface RoutedModel extends AsyncDisposable {
  /** There is none if the model did not fit or load. */
  readonly device: Model | undefined;
  /** Why there is none. */
  readonly loadError: MinnowError | undefined;
  generate(input: Input, options?: GenerateOptions): Promise<RoutedReply>;
  stream(input: Input, options?: GenerateOptions): ReplyStream<RoutedReply>;
  dispose(): Promise<void>;
}

const RETRY_SLOW_MS = 60_000;
/** A shorter reply's speed is mostly noise. */
const MIN_TIMED_TOKENS = 8;

async function loadIfItFits(source: ModelSource, options: LoadOptions, when: FallbackPolicy): Promise<Model> {
  if (hasLoader(source)) return source.load(options);
  const found = when.doesNotFit ? await inspect(source, options) : undefined;
  if (found?.fits === false) throw new MinnowError("out-of-memory", found.reason ?? "the model does not fit");
  return load(source, options);
}

export async function loadWithFallback(source: ModelSource, options: FallbackOptions): Promise<RoutedModel> {
  const { server: address, when: rules, ...loadOptions } = { ...options };
  const [server, when, disposal] = [toServer(address), toPolicy(rules), new AbortController()];
  let [device, loadError]: [Model?, MinnowError?] = [];
  try {
    device = await loadIfItFits(source, loadOptions, when);
  } catch (error) {
    if (!causeOf(error, when)) throw error;
    loadError = error as MinnowError;
  }
  let slowUntil = 0;

  /** Gives the reply, or why the server is to be asked. */
  async function tryDevice(
    model: Model,
    input: Input,
    options: GenerateOptions,
    onText: Stream["onText"] | undefined,
  ): Promise<Reply | FallbackCause> {
    const [{ firstTokenMs, tokensPerSecond }, late] = [when.tooSlow ?? {}, new AbortController()];
    const timer = firstTokenMs ? setTimeout(() => late.abort(), firstTokenMs) : undefined;
    // What the caller has been given cannot be taken back, so from then on the reply is the device's.
    let hasGiven = false;
    const relay =
      <T>(listener: ((piece: T) => void) | undefined) =>
      (piece: T) => {
        clearTimeout(timer);
        hasGiven ||= listener != null;
        listener?.(piece);
      };
    try {
      if (performance.now() < slowUntil) return "too-slow";
      if (typeof when.promptTooLong === "number") {
        const { tools, thinking } = options;
        const count = await model.countTokens(input, { tools, thinking } as GenerateOptions);
        if (count > when.promptTooLong) return "prompt-too-long";
      }
      const reply = await withAnySignal([options.signal, late.signal], async (signal) => {
        const listeners = { onReasoning: relay(options.onReasoning), onToolCall: relay(options.onToolCall) };
        return forward(model.stream(input, { ...options, ...listeners, signal }), relay(onText));
      });
      const isTimed = tokensPerSecond && reply.usage.completionTokens >= MIN_TIMED_TOKENS;
      if (isTimed && reply.timings.decodeTokensPerSecond < tokensPerSecond)
        slowUntil = performance.now() + RETRY_SLOW_MS;
      return reply;
    } catch (error) {
      options.signal?.throwIfAborted();
      const cause = late.signal.aborted ? "too-slow" : causeOf(error, when);
      if (hasGiven || !cause) throw error;
      return cause;
    } finally {
      clearTimeout(timer);
    }
  }

  async function route(input: Input, given?: GenerateOptions, stream?: Stream): Promise<RoutedReply> {
    const [ownSignal, rest] = splitOptions(given);
    ensureListeners(rest.onReasoning, rest.onToolCall);
    return withAnySignal([ownSignal, stream?.signal, disposal.signal], async (signal) => {
      signal.throwIfAborted();
      const options = { ...rest, signal };
      const obstacle = deviceOnly(input, options);
      if (obstacle && !device)
        throw invalid(
          `${obstacle} cannot be sent to a server, and the model is not on the device (${loadError?.message})`,
        );
      const outcome = !device
        ? (causeOf(loadError, when) as FallbackCause)
        : obstacle
          ? await forward(device.stream(input, options), stream?.onText)
          : await tryDevice(device, input, options, stream?.onText);
      if (typeof outcome !== "string") return { ...outcome, ranOn: "device" };
      telemetry.observer?.sentToServer(outcome);
      const [resolved, check] = resolveSchemas(options);
      return {
        ...(await check(await askServer(server, input, resolved, stream?.onText))),
        ranOn: "server",
        fallbackCause: outcome,
      };
    });
  }

  const dispose = async () => {
    disposal.abort(new MinnowError("disposed", "the model was disposed; load it again"));
    await device?.dispose();
  };
  return {
    device,
    loadError,
    generate: (input, options) => route(input, options),
    stream: (input, options) => createStream((stream) => route(input, options, stream)),
    dispose,
    [ASYNC_DISPOSE]: dispose,
  };
}
