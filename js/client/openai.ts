// A model's OpenAI-compatible methods. The runtime parses the requests and writes the responses, with the
// same code as `minnow serve`; this module only passes them through.

import { splitOptions, toJson } from "../rpc/arguments.js";
import type { RpcClient } from "../rpc/client.js";
import { withAnySignal } from "../rpc/signals.js";
import { embed } from "./embed.js";
import type { OpenAiMethods, RequestOptions } from "./openai-types.js";
import { sendRequest } from "./requests.js";
import { type ReplyCheck, resolveSchemas } from "./schemas.js";
import { createStream } from "./stream.js";

interface Body {
  stream?: boolean | null;
  tools?: unknown;
  response_format?: { json_schema?: { schema?: unknown } };
}

function withJsonSchemas(body: Body | undefined): [Body | undefined, ReplyCheck] {
  const format = body?.response_format;
  const [{ schema, tools }, check] = resolveSchemas({
    schema: format?.json_schema?.schema,
    tools: body?.tools,
  });
  const changes = {
    ...(tools != null && { tools }),
    ...(schema != null && {
      response_format: { ...format, json_schema: { ...format?.json_schema, schema } },
    }),
  };
  return [Object.keys(changes).length > 0 ? { ...body, ...changes } : body, check];
}

async function complete(
  rpc: RpcClient,
  endpoint: "chat" | "text",
  request: Body | undefined,
  options: RequestOptions | undefined,
): Promise<unknown> {
  const [ownSignal] = splitOptions(options);
  const controller = new AbortController();
  const [body, check] = withJsonSchemas(request);
  const argument = { input: toJson(body), options: "null", streams: true, endpoint };
  const send = (onOpenAi: (value: unknown) => void, streamSignal?: AbortSignal) =>
    withAnySignal([ownSignal, controller.signal, streamSignal], (signal) =>
      sendRequest(rpc, argument, { signal, onOpenAi }).then(check),
    );
  if (!body?.stream) {
    const values: unknown[] = [];
    await send((value) => values.push(value));
    return values[0];
  }
  // Resolves at the first chunk, so that an invalid request rejects here and not in the app's loop.
  return new Promise((resolve, reject) => {
    const stream = createStream<Awaited<ReturnType<typeof send>>, unknown>(({ onText: enqueue, signal }) =>
      send((chunk) => {
        enqueue(chunk);
        resolve(Object.assign(stream, { controller }));
      }, signal),
    );
    stream.reply.catch(reject);
  });
}

async function embedAll(
  rpc: RpcClient,
  request: unknown,
  options: RequestOptions | undefined,
): Promise<unknown> {
  const [signal] = splitOptions(options);
  const body = toJson(request);
  const vectors = await embed(rpc, await rpc.call("textsToEmbed", body), signal && { signal });
  return rpc.call("embeddingsReply", { body, joined: vectors.flatMap((vector) => [...vector]) });
}

export function openAiMethods(rpc: RpcClient): OpenAiMethods {
  return {
    chat: {
      completions: {
        create: (body: object, options?: RequestOptions) => complete(rpc, "chat", body, options) as never,
      },
    },
    completions: {
      create: (body: object, options?: RequestOptions) => complete(rpc, "text", body, options) as never,
    },
    embeddings: { create: (body, options) => embedAll(rpc, body, options) as never },
  };
}
