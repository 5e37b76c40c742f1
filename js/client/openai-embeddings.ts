// Answers a request for embeddings in OpenAI's format.

import type { RpcClient } from "../rpc/client.js";
import { embed } from "./embed.js";

/** `body` is the request as JSON. */
export async function createEmbeddings(
  rpc: RpcClient,
  body: string,
  signal: AbortSignal | undefined,
): Promise<object> {
  const texts = await rpc.call("textsToEmbed", body, { signal });
  // That call has refused any text that is too long, unless the request allows it to be cut.
  const vectors = await embed(rpc, texts, { truncate: true, ...(signal && { signal }) });
  return rpc.call("embeddingsReply", { body, joined: vectors.flatMap((vector) => [...vector]) }, { signal });
}
