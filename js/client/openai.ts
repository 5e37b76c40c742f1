// A model's OpenAI-compatible methods. The runtime parses the requests and writes the responses, with the
// same code as `minnow serve`; this module only passes them through.

import { splitOptions, toJson } from "../rpc/arguments.js";
import type { RpcClient } from "../rpc/client.js";
import type { SpeechEndpoint, TextEndpoint } from "../rpc/protocol.js";
import { withAnySignal } from "../rpc/signals.js";
import { onDemand } from "./on-demand.js";
import { fetchFromModel } from "./openai-fetch.js";
import type { OpenAiMethods, RequestOptions } from "./openai-types.js";
import { sendRequest } from "./requests.js";
import { type ReplyCheck, resolveSchemas } from "./schemas.js";
import { requestSearch } from "./search.js";
import { createStream } from "./stream.js";

interface Body {
  stream?: boolean | null;
  tools?: unknown;
  response_format?: { json_schema?: { schema?: unknown } };
  text?: { format?: { schema?: unknown } };
}

function withJsonSchemas(body: Body | undefined): [Body | undefined, ReplyCheck] {
  const format = body?.response_format;
  const text = body?.text;
  const [{ schema, tools }, check] = resolveSchemas({
    schema: format?.json_schema?.schema ?? text?.format?.schema,
    tools: body?.tools,
  });
  const changes = {
    ...(tools != null && { tools }),
    ...(format?.json_schema?.schema != null && {
      response_format: { ...format, json_schema: { ...format.json_schema, schema } },
    }),
    ...(text?.format?.schema != null && { text: { ...text, format: { ...text.format, schema } } }),
  };
  return [Object.keys(changes).length > 0 ? { ...body, ...changes } : body, check];
}

async function complete(
  rpc: RpcClient,
  endpoint: TextEndpoint,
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

export function openAiMethods(rpc: RpcClient): OpenAiMethods {
  const completions = (endpoint: TextEndpoint) => ({
    create: (body: object, options?: RequestOptions) => complete(rpc, endpoint, body, options) as never,
  });
  const speech = (endpoint: SpeechEndpoint) => ({
    create: async (body: object, options?: RequestOptions) =>
      (await onDemand.speech()).create(rpc, endpoint, body, options) as never,
  });
  return {
    audio: { transcriptions: speech("transcriptions"), translations: speech("translations") },
    chat: { completions: completions("chat") },
    completions: completions("text"),
    responses: completions("responses"),
    embeddings: {
      create: async (body, options) =>
        requestSearch(rpc, "embeddings", toJson(body), splitOptions(options)[0]) as never,
    },
    fetch: (input, init) => fetchFromModel(rpc, input, init),
  };
}
