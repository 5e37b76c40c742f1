// minnow-llm/fallback: runs requests on the device, and sends them to the app's OpenAI-compatible server when
// the app's policy says that the device is not enough.

import { snapshot } from "./client/content.js";
import { ASYNC_DISPOSE } from "./client/dispose.js";
import { hasLoader } from "./client/lazy-model.js";
import { load } from "./client/load.js";
import { telemetry } from "./client/observer.js";
import { ensureListeners, type Stream } from "./client/requests.js";
import { resolveSchemas } from "./client/schemas.js";
import { inspect } from "./client/store.js";
import { createStream, forward } from "./client/stream.js";
import type {
  GenerateOptions,
  Input,
  LoadOptions,
  Model,
  ModelSource,
  Reply,
  ReplyStream,
} from "./client/types.js";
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
import { invalidArgument, splitOptions } from "./rpc/arguments.js";
import { MinnowError } from "./rpc/errors.js";
import { mapImages } from "./rpc/images.js";
import { withAnySignal } from "./rpc/signals.js";

export type { FallbackCause, FallbackPolicy, FallbackServer };

export interface FallbackOptions extends LoadOptions {
  server: FallbackServer;
  when: FallbackPolicy;
}

/** A server's reply has no `tokens`, since they would be of another vocabulary. */
export type RoutedReply = Reply & ({ ranOn: "device" } | { ranOn: "server"; fallbackCause: FallbackCause });

export interface RoutedModel extends AsyncDisposable {
  /** The model on the device, or `undefined` if it did not fit or failed to load. */
  readonly device: Model | undefined;
  /** Why `device` is `undefined`. */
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

/** Loads a model like `load`. Requests go to `options.server` in the cases that `options.when` turns on. */
export async function loadWithFallback(source: ModelSource, options: FallbackOptions): Promise<RoutedModel> {
  const { server: address, when: rules, ...loadOptions } = { ...options };
  const server = toServer(address);
  const when = toPolicy(rules);
  const disposal = new AbortController();
  let device: Model | undefined;
  let loadError: MinnowError | undefined;
  try {
    device = await loadIfItFits(source, loadOptions, when);
  } catch (error) {
    if (!causeOf(error, when)) throw error;
    loadError = error as MinnowError;
  }
  let slowUntil = 0;

  /** Returns the device's reply, or the reason to ask the server. */
  async function tryDevice(
    model: Model,
    input: Input,
    options: GenerateOptions,
    onText: Stream["onText"] | undefined,
  ): Promise<Reply | FallbackCause> {
    const { firstTokenMs, tokensPerSecond } = when.tooSlow ?? {};
    const deadline = new AbortController();
    const timer = firstTokenMs ? setTimeout(() => deadline.abort(), firstTokenMs) : undefined;
    // Streamed output cannot be taken back, so once any has reached the app, there is no fallback.
    let hasStreamed = false;
    const relay =
      <T>(listener: ((piece: T) => void) | undefined) =>
      (piece: T) => {
        clearTimeout(timer);
        hasStreamed ||= listener != null;
        listener?.(piece);
      };
    try {
      if (performance.now() < slowUntil) return "too-slow";
      if (typeof when.promptTooLong === "number") {
        const { tools, thinking, schema, showSchema, imageTokens, onProgress } = options;
        const counting = { tools, thinking, schema, showSchema, imageTokens, onProgress };
        // Counting an image may have to fetch the projector.
        const count = await withAnySignal([options.signal, deadline.signal], (signal) =>
          model.countTokens(input, { ...counting, signal } as GenerateOptions),
        );
        if (count > when.promptTooLong) return "prompt-too-long";
      }
      const reply = await withAnySignal([options.signal, deadline.signal], async (signal) => {
        const listeners = { onReasoning: relay(options.onReasoning), onToolCall: relay(options.onToolCall) };
        return forward(model.stream(input, { ...options, ...listeners, signal }), relay(onText));
      });
      const isTimed = tokensPerSecond && reply.usage.completionTokens >= MIN_TIMED_TOKENS;
      if (isTimed && reply.timings.decodeTokensPerSecond < tokensPerSecond)
        slowUntil = performance.now() + RETRY_SLOW_MS;
      return reply;
    } catch (error) {
      options.signal?.throwIfAborted();
      const cause = deadline.signal.aborted ? "too-slow" : causeOf(error, when);
      if (hasStreamed || !cause) throw error;
      return cause;
    } finally {
      clearTimeout(timer);
    }
  }

  async function route(asked: Input, given?: GenerateOptions, stream?: Stream): Promise<RoutedReply> {
    // The server may be asked much later, and must see the same images.
    const input = Array.isArray(asked) ? mapImages(asked, snapshot) : asked;
    const [ownSignal, rest] = splitOptions(given);
    ensureListeners(rest);
    return withAnySignal([ownSignal, stream?.signal, disposal.signal], async (signal) => {
      signal.throwIfAborted();
      const options = { ...rest, signal };
      const deviceOnlyOption = deviceOnly(input, options);
      if (deviceOnlyOption && !device)
        throw invalidArgument(
          `${deviceOnlyOption} cannot be sent to a server, and the model is not on the device (${loadError?.message})`,
        );
      const outcome = !device
        ? (causeOf(loadError, when) as FallbackCause)
        : deviceOnlyOption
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
