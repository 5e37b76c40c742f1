// Returns a page minnow-llm/otel and the OpenTelemetry SDK, as an app's bundler would.

import { build } from "esbuild";
import { root } from "../../scripts/lib/shell.js";

const ENTRY = `
  export { metrics, trace } from "@opentelemetry/api";
  export { OTLPMetricExporter } from "@opentelemetry/exporter-metrics-otlp-http";
  export { OTLPTraceExporter } from "@opentelemetry/exporter-trace-otlp-http";
  export { MeterProvider, PeriodicExportingMetricReader } from "@opentelemetry/sdk-metrics";
  export { BasicTracerProvider, BatchSpanProcessor } from "@opentelemetry/sdk-trace-base";
  export { instrument } from "minnow-llm/otel";`;

/** The page has the rest of the package unbundled, and the two must share this module. */
const shareObserver = {
  name: "share-observer",
  setup: (bundler) =>
    bundler.onResolve({ filter: /\/observer\.js$/ }, () => ({
      path: "/dist/client/observer.js",
      external: true,
    })),
};

let bundle;

/** Sets the global `otel`. */
export async function addTelemetry(page) {
  bundle ??= build({
    stdin: { contents: ENTRY, resolveDir: root },
    bundle: true,
    format: "esm",
    write: false,
    plugins: [shareObserver],
  });
  const body = (await bundle).outputFiles[0].text;
  await page.route("**/otel-bundle.js", (route) => route.fulfill({ contentType: "text/javascript", body }));
  await page.evaluate(async () => {
    globalThis.otel = await import("/otel-bundle.js");
    globalThis.measured = [];
    const keep = (kind) => (name, options) => {
      const note = (value, labels) => measured.push({ kind, name, options, value, labels });
      return { add: note, record: note };
    };
    const meter = { createCounter: keep("createCounter"), createHistogram: keep("createHistogram") };
    /** Puts each measurement in `measured`. */
    globalThis.listingProvider = { getMeter: () => meter };
  });
}
