// `Model.embed` and `Model.rerank`, and the same in OpenAI's format. The engine packs a call's texts into batches.

import { ensureKnownOptions, invalidArgument, splitOptions, toJson } from "../rpc/arguments.js";
import type { RpcClient } from "../rpc/client.js";
import type { RpcMethods, SearchEndpoint } from "../rpc/protocol.js";
import { type Operation, observed } from "./observer.js";
import type { EmbedOptions, RankedDocument, RerankOptions } from "./types.js";

/** A longer list goes in several calls, since wasm memory never shrinks and tokenizing holds up the worker. */
const MAX_TEXTS_PER_CALL = 512;
const MAX_CHARACTERS_PER_CALL = 1 << 18;

/** A copy, in case the caller changes the list meanwhile. */
function toStrings(list: unknown, message: string): string[] {
  const texts: unknown[] | undefined = Array.isArray(list) ? [...list] : undefined;
  if (!texts?.every((text) => typeof text === "string")) throw invalidArgument(message);
  return texts;
}

function observe<T>(rpc: RpcClient, operation: Operation, work: Promise<T>): Promise<T> {
  return observed(rpc.observer?.request(operation), work, () => undefined);
}

async function pool(
  rpc: RpcClient,
  { texts, ...rest }: RpcMethods["pool"][0],
  signal: AbortSignal | undefined,
): Promise<Float32Array[]> {
  const results: Float32Array[] = [];
  while (results.length < texts.length) {
    const start = results.length;
    let characters = 0;
    const some = texts.slice(start, start + MAX_TEXTS_PER_CALL).filter((text, index) => {
      characters += text.length;
      return index === 0 || characters <= MAX_CHARACTERS_PER_CALL;
    });
    const argument = { ...rest, texts: some, ...(texts.length > 1 && { firstIndex: start }) };
    for (const result of await rpc.call("pool", argument, { signal }))
      results.push(Float32Array.from(result));
  }
  return results;
}

export async function embed(
  rpc: RpcClient,
  input: string | readonly string[],
  options: EmbedOptions | undefined,
): Promise<Float32Array[]> {
  const list = typeof input === "string" ? [input] : input;
  const texts = toStrings(list, "the texts must be a string, or a list of strings");
  const [signal, rest] = splitOptions(options);
  signal?.throwIfAborted();
  return observe(rpc, "embeddings", pool(rpc, { texts, options: toJson(rest) }, signal));
}

export async function rerank(
  rpc: RpcClient,
  query: string,
  documents: readonly string[],
  options: RerankOptions | undefined,
): Promise<RankedDocument[]> {
  if (typeof query !== "string") throw invalidArgument("the query must be a string");
  const texts = toStrings(documents, "the documents must be a list of strings");
  const [signal, { topK, ...rest }] = splitOptions(options);
  ensureKnownOptions(rest, ["topK", "truncate", "signal"]);
  if (topK != null && !(Number.isInteger(topK) && topK >= 1))
    throw invalidArgument(`topK must be a whole number, 1 or more, not ${toJson(topK)}`);
  signal?.throwIfAborted();
  const scores = await observe(rpc, "rerank", pool(rpc, { query, texts, options: toJson(rest) }, signal));
  const ranked = scores.map(([score = 0], index) => ({ index, score })).sort((a, b) => b.score - a.score);
  return ranked.slice(0, topK ?? ranked.length);
}

/** Answers a request in OpenAI's format, or for reranking in Jina's and Cohere's. `body` is JSON. */
export function requestSearch(
  rpc: RpcClient,
  endpoint: SearchEndpoint,
  body: string,
  signal: AbortSignal | undefined,
): Promise<object> {
  return observe(rpc, endpoint, rpc.call("search", { endpoint, body }, { signal }));
}
