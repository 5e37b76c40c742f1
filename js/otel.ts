// minnow-llm/otel: spans and metrics through the app's own OpenTelemetry set-up. It sends nothing itself.

import { type Attributes, type MeterProvider, metrics, type TracerProvider, trace } from "@opentelemetry/api";
import { invalid } from "./arguments.js";
import { type Observer, telemetry } from "./observer.js";
import { createInstruments } from "./otel/instruments.js";
import { ModelWatch, type Recorder } from "./otel/watch.js";

export interface InstrumentOptions {
  /** Default: the global one, which must be set first. */
  meterProvider?: MeterProvider;
  tracerProvider?: TracerProvider;
  /** Default: `desktop-` or `mobile-`, and `low`, `mid` or `high` by cores and memory. */
  deviceClass?: string;
  /** Added to every span and measurement, such as `minnow.model.version` for a model with no manifest. */
  attributes?: Attributes;
}

const SCOPE = "minnow-llm";

/** Only Chromium tells it. */
function deviceGibibytes(): number | undefined {
  return (globalThis.navigator as { deviceMemory?: number } | undefined)?.deviceMemory;
}

/** Coarse, so that it does not single a device out. */
function classifyDevice(): string {
  const { userAgent = "", hardwareConcurrency: cores = 1, maxTouchPoints = 0 } = globalThis.navigator ?? {};
  // An iPad says that it is a Mac.
  const isMobile = /Mobi|Android/.test(userAgent) || (/Macintosh/.test(userAgent) && maxTouchPoints > 1);
  const rank = Math.min(cores, deviceGibibytes() ?? cores);
  return `${isMobile ? "mobile" : "desktop"}-${rank >= 8 ? "high" : rank >= 4 ? "mid" : "low"}`;
}

/** Records the models that are loaded from now on. Gives a function that stops it. */
export function instrument(options: InstrumentOptions = {}): () => void {
  const { meterProvider = metrics, tracerProvider = trace, deviceClass, attributes, ...rest } = options;
  const [unknown] = Object.keys(rest);
  if (unknown)
    throw invalid(
      `unknown option "${unknown}"; the choices are meterProvider, tracerProvider, deviceClass, attributes`,
    );
  const gibibytes = deviceGibibytes();
  const recorder: Recorder = {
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
    watch: (subject) => new ModelWatch(recorder, subject),
    sentToServer: (cause) =>
      recorder.instruments.fallbacks.add(1, {
        ...recorder.attributes,
        "minnow.fallback.to": "server",
        "minnow.fallback.cause": cause,
      }),
  };
  telemetry.observer = observer;
  return () => {
    recorder.isOn = false;
    if (telemetry.observer === observer) telemetry.observer = undefined;
  };
}
