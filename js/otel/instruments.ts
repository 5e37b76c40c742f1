// The metrics' names, units and buckets. All are histograms or counters, since gauges cannot be aggregated
// over many devices.

import type { Meter } from "@opentelemetry/api";

const powers = (first: number, factor: number, count: number) =>
  Array.from({ length: count }, (_, index) => Number((first * factor ** index).toPrecision(6)));

export function createInstruments(meter: Meter) {
  const histogram = (name: string, unit: string, description: string, explicitBucketBoundaries: number[]) =>
    meter.createHistogram(name, { unit, description, advice: { explicitBucketBoundaries } });
  const counter = (name: string, unit: string, description: string) =>
    meter.createCounter(name, { unit, description });
  // OpenTelemetry's recommended buckets for the two `gen_ai.server` metrics suit a data centre. These extend
  // them for devices.
  const slowStarts = [20, 40, 80];
  const quickTokens = [0.0025, 0.005];
  return {
    duration: histogram("gen_ai.client.operation.duration", "s", "A request", powers(0.01, 2, 14)),
    tokens: histogram(
      "gen_ai.client.token.usage",
      "{token}",
      "A prompt's or a reply's tokens",
      powers(1, 4, 14),
    ),
    firstToken: histogram("gen_ai.server.time_to_first_token", "s", "From a request to its first token", [
      ...[0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10],
      ...slowStarts,
    ]),
    betweenTokens: histogram(
      "gen_ai.server.time_per_output_token",
      "s",
      "A reply's mean time between tokens",
      [...quickTokens, ...[0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5]],
    ),
    load: histogram("minnow.load.duration", "s", "A load, with any download", powers(0.125, 2, 14)),
    queue: histogram("minnow.queue.depth", "{request}", "Requests ahead of a new one", [
      0,
      ...powers(1, 2, 9),
    ]),
    headroom: histogram("minnow.memory.headroom", "By", "Memory left after a load or a request", [
      0,
      ...[16, 32, 64, 128, 256, 512, 1024, 1536, 2048, 3072, 4096].map((mebibytes) => mebibytes * 2 ** 20),
    ]),
    cached: counter("minnow.cache.tokens", "{token}", "Prompt tokens, by whether the cache had them"),
    evictions: counter(
      "minnow.cache.evictions",
      "{page}",
      "Pages that were kept for reuse and then given up",
    ),
    errors: counter("minnow.errors", "{error}", "Loads and requests that failed"),
    losses: counter("minnow.device.losses", "{loss}", "Lost GPU devices"),
    fallbacks: counter("minnow.fallbacks", "{fallback}", "Times that less was used than was wanted"),
    slowdowns: counter("minnow.slowdowns", "{slowdown}", "Lasting drops in decode speed"),
  };
}

export type Instruments = ReturnType<typeof createInstruments>;
