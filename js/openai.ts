// OpenAI's methods on a model. The engine reads and writes the shapes, as it does for `minnow serve`.

import { splitOptions, toJson } from "./arguments.js";
import type { Caller } from "./caller.js";
import { embed } from "./embed.js";
import type { OpenAiShapes, RequestOptions } from "./openai-types.js";
import { sendRequest } from "./requests.js";
import { type ReplyCheck, resolveSchemas } from "./schemas.js";
import { withAnySignal } from "./signals.js";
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
  caller: Caller,
  endpoint: "chat" | "text",
  given: Body | undefined,
  options: RequestOptions | undefined,
): Promise<unknown> {
  const [[ownSignal], controller] = [splitOptions(options), new AbortController()];
  const [body, check] = withJsonSchemas(given);
  const argument = { input: toJson(body), options: "null", streams: true, endpoint };
  const send = (onOpenAi: (value: unknown) => void, leaving?: AbortSignal) =>
    withAnySignal([ownSignal, controller.signal, leaving], (signal) =>
      sendRequest(caller, argument, { signal, onOpenAi }).then(check),
    );
  if (!body?.stream) {
    const values: unknown[] = [];
    await send((value) => values.push(value));
    return values[0];
  }
  // A request that is refused rejects here, and not in the loop.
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
  caller: Caller,
  given: unknown,
  options: RequestOptions | undefined,
): Promise<unknown> {
  const [[signal], body] = [splitOptions(options), toJson(given)];
  const vectors = await embed(caller, await caller.call("textsToEmbed", body), signal && { signal });
  return caller.call("embeddingsReply", { body, joined: vectors.flatMap((vector) => [...vector]) });
}

export function openAiShapes(caller: Caller): OpenAiShapes {
  return {
    chat: {
      completions: {
        create: (body: object, options?: RequestOptions) => complete(caller, "chat", body, options) as never,
      },
    },
    completions: {
      create: (body: object, options?: RequestOptions) => complete(caller, "text", body, options) as never,
    },
    embeddings: { create: (body, options) => embedAll(caller, body, options) as never },
  };
}
