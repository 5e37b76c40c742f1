// minnow-llm/otel in a page, against the official SDK and a real Prometheus.

import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { test } from "node:test";
import { PrometheusExporter } from "@opentelemetry/exporter-prometheus";
import { MeterProvider } from "@opentelemetry/sdk-metrics";
import { SlowdownDetector } from "../../dist/otel/slowdown.js";
import { serve } from "../../scripts/lib/server.js";
import { attempt, root } from "../../scripts/lib/shell.js";
import { eventually, startServer } from "../programs.js";
import { modelName, needs, scratchFolder } from "../support.js";
import { modelUrl, openPage } from "./support.js";
import { addTelemetry } from "./telemetry.js";

const SOURCE = `${modelUrl("Q4_0")}?token=hush`;

/** Runs in the page. Two cache hits, a queue, evictions, an abort, a refusal that quotes the user, and a failed load. */
async function work(source) {
  const model = await load(source, { contextLength: 96, threads: 1, memoryLimit: 5e8, cache: false });
  const say = (word, options) =>
    model.generate(`Hush, ${word}: name the capital of France.`, { ...GREEDY, ...options });
  const replies = [await say("one"), await say("one")];
  replies.push(...(await Promise.all([say("two", { maxTokens: 2 }), say("three", { maxTokens: 2 })])));
  replies.push(await model.generate({ prompt: "hush ".repeat(35) }, { maxTokens: 2 }));
  await failure(say("four", { signal: AbortSignal.abort() }));
  const refusal = await failure(say("five", { hush: true }));
  await failure(load(source, { memoryLimit: 1e6, cache: false }));
  const stats = await model.stats();
  await model.dispose();
  return { replies, refusal, stats };
}

const plain = ({ attributes }) =>
  Object.fromEntries(attributes.map(({ key, value }) => [key, Object.values(value)[0]]));
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

test("a page exports spans and metrics over OTLP, and no text from a user or a model", async (t) => {
  const bodies = { "/v1/metrics": [], "/v1/traces": [] };
  const { page, requests } = await openPage(t, {
    intercept(request, response) {
      if (request.method !== "POST") return false;
      text(request).then((body) => response.end("{}", () => bodies[request.url].push(body)));
      return true;
    },
  });
  await addTelemetry(page);
  await page.evaluate(() => {
    const exporter = new otel.OTLPMetricExporter({ url: `${location.origin}/v1/metrics` });
    const spans = new otel.OTLPTraceExporter({ url: `${location.origin}/v1/traces` });
    globalThis.providers = [
      new otel.MeterProvider({ readers: [new otel.PeriodicExportingMetricReader({ exporter })] }),
      new otel.BasicTracerProvider({ spanProcessors: [new otel.BatchSpanProcessor(spans)] }),
    ];
    otel.metrics.setGlobalMeterProvider(providers[0]);
    otel.trace.setGlobalTracerProvider(providers[1]);
  });
  const unwatched = () => page.evaluate((source) => failure(load(source)), "/missing.gguf");
  await unwatched();
  await page.evaluate(() => {
    globalThis.stopRecording = otel.instrument({ attributes: { "minnow.model.version": "7" } });
  });
  const { replies, refusal, stats } = await page.evaluate(work, SOURCE);
  await page.evaluate(() => stopRecording());
  await unwatched();
  await page.evaluate(() => Promise.all(providers.map((provider) => provider.shutdown())));
  await eventually(
    () => Object.values(bodies).every((list) => list.length > 0),
    () => requests.join("\n"),
  );

  for (const written of [replies[0].text, refusal]) assert.match(written, /hush|Paris|France/i);
  assert.doesNotMatch(Object.values(bodies).join(), /hush|Paris|France|missing/i);

  const { metrics } = JSON.parse(bodies["/v1/metrics"].at(-1)).resourceMetrics[0].scopeMetrics[0];
  assert.deepEqual(Object.fromEntries(metrics.map(({ name, unit }) => [name, unit])), {
    "gen_ai.client.operation.duration": "s",
    "gen_ai.client.token.usage": "{token}",
    "gen_ai.server.time_to_first_token": "s",
    "gen_ai.server.time_per_output_token": "s",
    "minnow.load.duration": "s",
    "minnow.queue.depth": "{request}",
    "minnow.memory.headroom": "By",
    "minnow.cache.tokens": "{token}",
    "minnow.cache.evictions": "{page}",
    "minnow.errors": "{error}",
    "minnow.device.losses": "{loss}",
    "minnow.fallbacks": "{fallback}",
    "minnow.slowdowns": "{slowdown}",
  });
  const points = (name, value) => {
    const { histogram, sum } = metrics.find((metric) => metric.name === name);
    return (histogram ?? sum).dataPoints.filter(
      (point) => !value || Object.values(plain(point)).includes(value),
    );
  };
  const total = (name, value, field = "sum") =>
    sum(points(name, value).map((point) => Number(point[field] ?? point.asDouble)));
  const close = (found, read) => {
    const wanted = sum(replies.map(read));
    assert.ok(wanted > 0 && Math.abs(found - wanted) < 1e-9, `${found} is not ${wanted}`);
  };
  close(total("gen_ai.client.token.usage", "input"), ({ usage }) => usage.promptTokens);
  close(total("gen_ai.client.token.usage", "output"), ({ usage }) => usage.completionTokens);
  close(total("minnow.cache.tokens", "hit"), ({ usage }) => usage.cachedTokens);
  close(total("minnow.cache.tokens", "miss"), ({ usage }) => usage.promptTokens - usage.cachedTokens);
  close(total("gen_ai.server.time_to_first_token"), ({ timings }) => timings.firstTokenMs / 1000);
  close(total("gen_ai.server.time_per_output_token"), ({ timings }) => 1 / timings.decodeTokensPerSecond);
  assert.ok(stats.evictedPages > 0);
  assert.deepEqual(
    [
      total("minnow.cache.evictions"),
      points("minnow.memory.headroom")[0].min,
      total("minnow.queue.depth"),
      total("minnow.load.duration", undefined, "count"),
      total("gen_ai.client.operation.duration", undefined, "count"),
      total("minnow.fallbacks", "cpu"),
      points("minnow.errors").map((point) => [plain(point)["error.type"], point.asDouble]),
    ],
    [
      stats.evictedPages,
      5e8 - stats.memoryBytes,
      1,
      2,
      7,
      1,
      [
        ["invalid-argument", 1],
        ["out-of-memory", 1],
      ],
    ],
  );
  const { "minnow.device.class": device, ...labels } = plain(points("gen_ai.server.time_to_first_token")[0]);
  assert.match(device, /^desktop-(low|mid|high)$/);
  assert.deepEqual(labels, {
    "gen_ai.provider.name": "minnow",
    "gen_ai.operation.name": "chat",
    "gen_ai.request.model": modelName("Q4_0"),
    "minnow.model.version": "7",
    "minnow.backend": "cpu",
  });

  const spans = bodies["/v1/traces"].flatMap((body) => JSON.parse(body).resourceSpans[0].scopeSpans[0].spans);
  assert.deepEqual(
    spans.map(
      ({ name, status }) => `${name.replace(` ${modelName("Q4_0")}`, "")}${status.code === 2 ? "!" : ""}`,
    ),
    ["load", "chat", "chat", "chat", "chat", "text_completion", "chat", "chat!", "load!"],
  );
  assert.equal(
    Number(plain(spans[2])["gen_ai.usage.cache_read.input_tokens"]),
    replies[1].usage.cachedTokens,
  );
});

const needsPrometheus = needs(attempt("prometheus", ["--version"]) !== undefined, "Prometheus");

test("every query of the dashboard finds a page's measurements in Prometheus", needsPrometheus, async (t) => {
  const { page } = await openPage(t);
  await addTelemetry(page);
  await page.evaluate(() => void otel.instrument({ meterProvider: listingProvider, deviceClass: "kiosk" }));
  await page.evaluate(work, SOURCE);
  const measured = await page.evaluate(() => measured);

  // The Prometheus exporter runs only in Node, so the page's calls are made again here, once for each scrape.
  const exporter = new PrometheusExporter({ preventServerStart: true });
  const meter = new MeterProvider({ readers: [exporter] }).getMeter("minnow-llm");
  const target = await serve({
    intercept(request, response) {
      for (const { kind, name, options, value, labels } of measured)
        meter[kind](name, options)[kind === "createCounter" ? "add" : "record"](value, labels);
      exporter.getMetricsRequestHandler(request, response);
      return true;
    },
  });
  t.after(target.close);
  const folder = scratchFolder();
  const job = {
    job_name: "pages",
    scrape_interval: "1s",
    static_configs: [{ targets: [new URL(target.origin).host] }],
  };
  writeFileSync(join(folder, "config.yaml"), JSON.stringify({ scrape_configs: [job] }));
  const prometheus = await startServer(
    "prometheus",
    (port) => [
      `--config.file=${join(folder, "config.yaml")}`,
      `--storage.tsdb.path=${join(folder, "data")}`,
      `--web.listen-address=127.0.0.1:${port}`,
    ],
    "/-/ready",
  );
  t.after(prometheus.close);

  const { panels, templating } = JSON.parse(readFileSync(join(root, "telemetry", "dashboard.json"), "utf8"));
  const ask = async (path, query) => {
    const answer = await (
      await fetch(`${prometheus.origin}/api/v1/${path}?${new URLSearchParams(query)}`)
    ).json();
    assert.equal(answer.status, "success", answer.error);
    return answer.data;
  };
  const queries = panels.flatMap(({ targets }) => targets.map(({ expr }) => expr));
  assert.ok(queries.length >= 20);
  for (const expr of queries) {
    const query = expr
      .replaceAll("$__rate_interval", "1m")
      .replaceAll("$device", "kiosk")
      .replace(/\$\w+/g, ".*");
    const hasData = async () =>
      (await ask("query", { query })).result.some(({ value }) => Number.isFinite(Number(value[1])));
    await eventually(hasData, () => `no data for ${query}`);
  }
  const [, series, label] = /\((\w+), (\w+)\)/.exec(templating.list[1].query);
  assert.deepEqual(await ask(`label/${label}/values`, { "match[]": series }), ["kiosk"]);
});

test("a slowdown is a sustained drop at one context length, and counts once", () => {
  const detector = new SlowdownDetector();
  const starts = (speeds, prompt = 50, tokens = 20) =>
    speeds.map((speed) => (detector.record(prompt, tokens, speed) ? "!" : ".")).join("");
  assert.equal(starts([40, 41, 39, 10, 40, 40]), "......");
  assert.equal(starts([15, 15, 15, 15], 3000), "....");
  assert.equal(starts([5, 5, 5], 50, 3), "...");
  assert.equal(starts([20, 20, 20, 26, 26, 20, 20]), ".!.....");
  assert.equal(starts([40, 40, 20, 20]), "...!");
});
