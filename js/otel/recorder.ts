// Records one model's loads and requests as OpenTelemetry spans and metrics.

import { type Attributes, type Span, SpanKind, SpanStatusCode, type Tracer } from "@opentelemetry/api";
import type {
  ModelIdentity,
  ModelObserver,
  Operation,
  OperationObserver,
  ReplyMetrics,
} from "../client/observer.js";
import type { ModelInfo, Stats } from "../client/types.js";
import { WASM_BYTES } from "../rpc/protocol.js";
import type { Instruments } from "./instruments.js";
import { SlowdownDetector } from "./slowdown.js";

export interface RecorderContext {
  tracer: Tracer;
  instruments: Instruments;
  /** On every span and measurement. */
  attributes: Attributes;
  deviceBytes: number | undefined;
  isOn: boolean;
}

export class ModelRecorder implements ModelObserver {
  readonly loading: ModelObserver["loading"];
  readonly #context: RecorderContext;
  readonly #identity: ModelIdentity;
  readonly #slowdown = new SlowdownDetector();
  #backend: ModelInfo["backend"] | undefined;
  #stats: (() => Promise<Stats>) | undefined;
  #evicted = 0;
  #started = 0;
  #ended = 0;

  constructor(context: RecorderContext, identity: ModelIdentity) {
    this.#context = context;
    this.#identity = identity;
    this.loading = this.#begin("load", ({ info, stats }, span) => {
      this.#backend = info.backend;
      this.#stats = stats;
      const { evictions, losses, slowdowns } = context.instruments;
      // A rate sees only changes, so each counter starts at 0, or its first event would be missed.
      for (const counter of [evictions, losses, slowdowns]) counter.add(0, this.#labels());
      if (info.fallbackReason) this.#fellBack(identity.isOlder ? "older-version" : info.backend);
      span.setAttributes({ "minnow.threads": info.threads, "minnow.context_length": info.contextLength });
    });
  }

  #labels(more?: Attributes): Attributes {
    const { name, version } = this.#identity;
    return {
      ...this.#context.attributes,
      "gen_ai.request.model": name,
      ...(version !== undefined && { "minnow.model.version": version }),
      ...(this.#backend && { "minnow.backend": this.#backend }),
      ...more,
    };
  }

  #fellBack(to: string): void {
    this.#context.instruments.fallbacks.add(1, this.#labels({ "minnow.fallback.to": to }));
  }

  #begin<T>(
    operation: Operation | "load",
    record: (value: T, span: Span) => void,
    ended?: () => void,
  ): OperationObserver<T> {
    const { tracer, instruments } = this.#context;
    const began = performance.now();
    const named = { "gen_ai.operation.name": operation };
    const span = tracer.startSpan(`${operation} ${this.#identity.name}`, {
      kind: SpanKind.INTERNAL,
      attributes: this.#labels(named),
    });
    const end = (outcome: Attributes) => {
      const labels = this.#labels({ ...named, ...outcome });
      instruments[operation === "load" ? "load" : "duration"].record(
        (performance.now() - began) / 1000,
        labels,
      );
      span.setAttributes(labels).end();
      ended?.();
      void this.#sample();
    };
    return {
      succeeded: (value) => {
        record(value, span);
        end({});
      },
      failed: (type) => {
        // The message is left out, since it may quote the prompt.
        if (type !== "aborted") {
          span.setStatus({ code: SpanStatusCode.ERROR });
          instruments.errors.add(1, this.#labels({ ...named, "error.type": type }));
        }
        end({ "error.type": type });
      },
    };
  }

  async #sample(): Promise<void> {
    // It fails once the model is disposed.
    const stats = await this.#stats?.().catch(() => undefined);
    if (!stats) return;
    const { instruments, deviceBytes = WASM_BYTES } = this.#context;
    const limit = Math.min(this.#identity.memoryLimit ?? WASM_BYTES, deviceBytes, WASM_BYTES);
    instruments.headroom.record(Math.max(0, limit - stats.memoryBytes), this.#labels());
    instruments.evictions.add(Math.max(0, stats.evictedPages - this.#evicted), this.#labels());
    this.#evicted = stats.evictedPages;
  }

  #recordReply({ usage, timings, finishReason }: ReplyMetrics, operation: Operation, span: Span): void {
    const { instruments } = this.#context;
    const labels = (more?: Attributes) => this.#labels({ "gen_ai.operation.name": operation, ...more });
    instruments.tokens.record(usage.promptTokens, labels({ "gen_ai.token.type": "input" }));
    instruments.tokens.record(usage.completionTokens, labels({ "gen_ai.token.type": "output" }));
    instruments.cached.add(usage.cachedTokens, labels({ "minnow.cache.result": "hit" }));
    instruments.cached.add(
      usage.promptTokens - usage.cachedTokens,
      labels({ "minnow.cache.result": "miss" }),
    );
    instruments.firstToken.record(timings.firstTokenMs / 1000, labels());
    if (timings.decodeTokensPerSecond > 0)
      instruments.betweenTokens.record(1 / timings.decodeTokensPerSecond, labels());
    span.setAttributes({
      "gen_ai.usage.input_tokens": usage.promptTokens,
      "gen_ai.usage.output_tokens": usage.completionTokens,
      "gen_ai.usage.cache_read.input_tokens": usage.cachedTokens,
      "gen_ai.response.finish_reasons": [finishReason],
      "gen_ai.response.time_to_first_chunk": timings.firstTokenMs / 1000,
    });
  }

  request(operation: Operation): OperationObserver<ReplyMetrics | undefined> | undefined {
    const { instruments, isOn } = this.#context;
    if (!isOn) return undefined;
    const ahead = this.#started - this.#ended;
    const number = ++this.#started;
    instruments.queue.record(ahead, this.#labels());
    const record = (metrics: ReplyMetrics | undefined, span: Span) => {
      if (!metrics) return;
      this.#recordReply(metrics, operation, span);
      const { usage, timings, speculation } = metrics;
      // Concurrent requests and many draft tokens change a reply's speed, so such replies say nothing
      // about the device.
      const hasFewDrafts = 10 * (speculation?.draftedTokens ?? 0) <= usage.completionTokens;
      const isTypical = ahead === 0 && number === this.#started && hasFewDrafts;
      if (
        isTypical &&
        this.#slowdown.record(usage.promptTokens, usage.completionTokens, timings.decodeTokensPerSecond)
      )
        instruments.slowdowns.add(1, this.#labels());
    };
    return this.#begin(operation, record, () => this.#ended++);
  }

  deviceLost(): void {
    if (this.#context.isOn) this.#context.instruments.losses.add(1, this.#labels());
  }

  rebuilt({ backend }: ModelInfo): void {
    if (this.#context.isOn && backend !== this.#backend && backend !== "webgpu") this.#fellBack(backend);
    this.#backend = backend;
  }
}
