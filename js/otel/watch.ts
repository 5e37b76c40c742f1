// Turns what happens to one model into spans and measurements.

import { type Attributes, type Span, SpanKind, SpanStatusCode, type Tracer } from "@opentelemetry/api";
import type { Figures, Operation, Outcome, Subject, Watch } from "../observer.js";
import { WASM_BYTES } from "../protocol.js";
import type { ModelInfo, Stats } from "../types.js";
import type { Instruments } from "./instruments.js";
import { SlowdownDetector } from "./slowdown.js";

export interface Recorder {
  tracer: Tracer;
  instruments: Instruments;
  /** On every span and measurement. */
  attributes: Attributes;
  deviceBytes: number | undefined;
  isOn: boolean;
}

export class ModelWatch implements Watch {
  readonly loading: Watch["loading"];
  readonly #recorder: Recorder;
  readonly #subject: Subject;
  readonly #slowdown = new SlowdownDetector();
  #backend: ModelInfo["backend"] | undefined;
  #stats: (() => Promise<Stats>) | undefined;
  #evicted = 0;
  #started = 0;
  #ended = 0;

  constructor(recorder: Recorder, subject: Subject) {
    this.#recorder = recorder;
    this.#subject = subject;
    this.loading = this.#begin("load", ({ info, stats }, span) => {
      [this.#backend, this.#stats] = [info.backend, stats];
      const { evictions, losses, slowdowns } = recorder.instruments;
      // A rate sees only changes, so a counter that starts at 1 would hide its first event.
      for (const counter of [evictions, losses, slowdowns]) counter.add(0, this.#labels());
      if (info.fallbackReason) this.#fellBack(subject.isOlder ? "older-version" : info.backend);
      span.setAttributes({ "minnow.threads": info.threads, "minnow.context_length": info.contextLength });
    });
  }

  #labels(more?: Attributes): Attributes {
    const { name, version } = this.#subject;
    return {
      ...this.#recorder.attributes,
      "gen_ai.request.model": name,
      ...(version !== undefined && { "minnow.model.version": version }),
      ...(this.#backend && { "minnow.backend": this.#backend }),
      ...more,
    };
  }

  #fellBack(to: string): void {
    this.#recorder.instruments.fallbacks.add(1, this.#labels({ "minnow.fallback.to": to }));
  }

  #begin<T>(
    operation: Operation | "load",
    record: (value: T, span: Span) => void,
    ended?: () => void,
  ): Outcome<T> {
    const [{ tracer, instruments }, began] = [this.#recorder, performance.now()];
    const named = { "gen_ai.operation.name": operation };
    const span = tracer.startSpan(`${operation} ${this.#subject.name}`, {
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
    const { instruments, deviceBytes = WASM_BYTES } = this.#recorder;
    const limit = Math.min(this.#subject.memoryLimit ?? WASM_BYTES, deviceBytes, WASM_BYTES);
    instruments.headroom.record(Math.max(0, limit - stats.memoryBytes), this.#labels());
    instruments.evictions.add(Math.max(0, stats.evictedPages - this.#evicted), this.#labels());
    this.#evicted = stats.evictedPages;
  }

  #recordReply({ usage, timings, finishReason }: Figures, operation: Operation, span: Span): void {
    const { instruments } = this.#recorder;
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

  request(operation: Operation): Outcome<Figures | undefined> | undefined {
    const { instruments, isOn } = this.#recorder;
    if (!isOn) return undefined;
    const [ahead, number] = [this.#started - this.#ended, ++this.#started];
    instruments.queue.record(ahead, this.#labels());
    const record = (figures: Figures | undefined, span: Span) => {
      if (!figures) return;
      this.#recordReply(figures, operation, span);
      const { usage, timings, speculation } = figures;
      // Company and guesses change a reply's speed, whatever the device does.
      const isTypical = ahead === 0 && number === this.#started && !speculation?.draftedTokens;
      if (
        isTypical &&
        this.#slowdown.hear(usage.promptTokens, usage.completionTokens, timings.decodeTokensPerSecond)
      )
        instruments.slowdowns.add(1, this.#labels());
    };
    return this.#begin(operation, record, () => this.#ended++);
  }

  deviceLost(): void {
    if (this.#recorder.isOn) this.#recorder.instruments.losses.add(1, this.#labels());
  }

  rebuilt({ backend }: ModelInfo): void {
    if (this.#recorder.isOn && backend !== this.#backend && backend !== "webgpu") this.#fellBack(backend);
    this.#backend = backend;
  }
}
