// minnow-llm/otel: spans and metrics through the app's own OpenTelemetry set-up. It sends nothing itself.

import { type Attributes, type MeterProvider, metrics, type TracerProvider, trace } from "@opentelemetry/api";
import { type Observer, telemetry } from "./client/observer.js";
import { createInstruments } from "./otel/instruments.js";
import { ModelRecorder, type RecorderContext } from "./otel/recorder.js";
import { ensureKnownOptions } from "./rpc/arguments.js";
import { isMobile } from "./storage/system.js";

export interface InstrumentOptions {
  /** Default: the global provider, which must be registered first. */
  meterProvider?: MeterProvider;
  tracerProvider?: TracerProvider;
  /** Default: `desktop-` or `mobile-`, and `low`, `mid` or `high` by cores and memory. */
  deviceClass?: string;
  /** Added to every span and measurement, such as `minnow.model.version` for a model with no manifest. */
  attributes?: Attributes;
}

const SCOPE = "minnow-llm";

/** Only Chromium reports it. */
function deviceGibibytes(): number | undefined {
  return (globalThis.navigator as { deviceMemory?: number } | undefined)?.deviceMemory;
}

/** Coarse, so that it cannot fingerprint a device. */
function classifyDevice(): string {
  const { hardwareConcurrency: cores = 1 } = globalThis.navigator ?? {};
  const rank = Math.min(cores, deviceGibibytes() ?? cores);
  return `${isMobile() ? "mobile" : "desktop"}-${rank >= 8 ? "high" : rank >= 4 ? "mid" : "low"}`;
}

/** Records spans and metrics for the models that are loaded from now on. Returns a function that stops it. */
export function instrument(options: InstrumentOptions = {}): () => void {
  const { meterProvider = metrics, tracerProvider = trace, deviceClass, attributes, ...rest } = options;
  ensureKnownOptions(rest, ["meterProvider", "tracerProvider", "deviceClass", "attributes"]);
  const gibibytes = deviceGibibytes();
  const context: RecorderContext = {
    tracer: tracerProvider.getTracer(SCOPE),
    instruments: createInstruments(meterProvider.getMeter(SCOPE)),
    attributes: {
      "gen_ai.provider.name": "minnow",
      "minnow.device.class": deviceClass ?? classifyDevice(),
      ...attributes,
    },
    deviceBytes: gibibytes && gibibytes * 2 ** 30,
    isOn: true,
  };
  const observer: Observer = {
    observeModel: (identity) => new ModelRecorder(context, identity),
    sentToServer: (cause) =>
      context.instruments.fallbacks.add(1, {
        ...context.attributes,
        "minnow.fallback.to": "server",
        "minnow.fallback.cause": cause,
      }),
  };
  telemetry.observer = observer;
  return () => {
    context.isOn = false;
    if (telemetry.observer === observer) telemetry.observer = undefined;
  };
}
