// `Model.fetch`: answers HTTP requests as `minnow serve` does, with no network. The runtime finds the route and
// writes the statuses, bodies and server-sent events; this module only wraps them in a `Response`.

import type { RpcClient } from "../rpc/client.js";
import { MinnowError } from "../rpc/errors.js";
import type { HttpResponse, TextEndpoint } from "../rpc/protocol.js";
import { withAnySignal } from "../rpc/signals.js";
import { onDemand } from "./on-demand.js";
import { sendRequest } from "./requests.js";
import { requestSearch } from "./search.js";

/** Only a URL's path matters, so a relative one works also where there is no page. */
const BASE_URL = "file:///";

function respond(body: BodyInit, contentType: string, status = 200): Response {
  return new Response(body, {
    status,
    headers: { "content-type": contentType, "cache-control": "no-store" },
  });
}

function respondJson({ status, body }: HttpResponse): Response {
  return respond(body, "application/json", status);
}

/** A stream's response resolves at its first event, so that an invalid request gets an error status. */
function generate(
  rpc: RpcClient,
  endpoint: TextEndpoint,
  input: string,
  ownSignal: AbortSignal | undefined,
): Promise<Response> {
  const reader = new AbortController();
  const encoder = new TextEncoder();
  let queue: ReadableStreamDefaultController<Uint8Array>;
  const events = new ReadableStream<Uint8Array>({
    start(controller) {
      queue = controller;
    },
    cancel: (reason) => reader.abort(reason),
  });
  return new Promise((resolve, reject) => {
    let response: Response | undefined;
    let hasEnded = false;
    const onOpenAi = (value: unknown) => {
      if (typeof value === "string") {
        queue.enqueue(encoder.encode(value));
        response ??= respond(events, "text/event-stream");
        resolve(response);
      } else if (value === null) {
        hasEnded = true;
        queue.close();
      } else resolve(respondJson({ status: 200, body: JSON.stringify(value) }));
    };
    const argument = { input, options: '{"serverSentEvents":true}', streams: true, endpoint };
    withAnySignal([ownSignal, reader.signal], (signal) =>
      sendRequest(rpc, argument, { signal, onOpenAi }),
    ).catch((error: unknown) => {
      // A stream that has ended has reported its failure in an event.
      if (!hasEnded) queue.error(error);
      reject(error);
    });
  });
}

/** It rejects as `fetch` does: when it is aborted, or when nothing is left to answer, as after `dispose`. */
export async function fetchFromModel(
  rpc: RpcClient,
  input: string | URL | Request,
  init: RequestInit | undefined,
): Promise<Response> {
  const isRequest = typeof input === "object" && "url" in input;
  const request = new Request(isRequest ? input : new URL(input, BASE_URL), init);
  // Not `request.signal`, which in Node stops following the caller's once `request` has been collected.
  const signal = init?.signal ?? (isRequest ? input.signal : undefined);
  const bytes = await request.arrayBuffer();
  try {
    const target = {
      method: request.method,
      path: new URL(request.url).pathname,
      bodyBytes: bytes.byteLength,
    };
    const route = await rpc.call("route", target, { signal });
    if (typeof route !== "string") return respondJson(route);
    if (route === "transcriptions" || route === "translations") {
      const form = new Response(bytes, { headers: request.headers });
      const { body, contentType } = await (await onDemand.speech()).answerForm(rpc, route, form, signal);
      return respond(body, contentType);
    }
    const body = new TextDecoder().decode(bytes);
    if (route !== "embeddings" && route !== "rerank") return await generate(rpc, route, body, signal);
    return respondJson({ status: 200, body: JSON.stringify(await requestSearch(rpc, route, body, signal)) });
  } catch (error) {
    if (!(error instanceof MinnowError) || rpc.closedError) throw error;
    return respondJson(
      await rpc.call("errorResponse", { code: error.code, message: error.message }, { signal }),
    );
  }
}
