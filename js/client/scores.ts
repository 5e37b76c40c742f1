// `Model.classify` and `Model.score`. The runtime checks the arguments, and computes the results.

import { splitOptions, toJson } from "../rpc/arguments.js";
import type { RpcClient } from "../rpc/client.js";
import { promptOptionsJson, withInput } from "./requests.js";
import type { Classification, ContinuationScore, Input, ScoreOptions } from "./types.js";

function request(rpc: RpcClient, areLabels: boolean, input: Input, texts: unknown, options?: ScoreOptions) {
  const [signal] = splitOptions(options);
  const argument = { texts: toJson(texts), options: promptOptionsJson(options), areLabels };
  return withInput(input, (sent) => rpc.call("score", { ...sent, ...argument }, { signal }));
}

export async function classify<Label extends string>(
  rpc: RpcClient,
  input: Input,
  labels: readonly Label[],
  options: ScoreOptions | undefined,
): Promise<Classification<Label>[]> {
  return (await request(rpc, true, input, labels, options)) as Classification<Label>[];
}

export async function score(
  rpc: RpcClient,
  input: Input,
  continuations: readonly string[],
  options: ScoreOptions | undefined,
): Promise<ContinuationScore[]> {
  if (Array.isArray(continuations) && continuations.length === 0) return [];
  return (await request(rpc, false, input, continuations, options)) as ContinuationScore[];
}
