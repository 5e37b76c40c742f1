// Transcription and translation in OpenAI's shape. The runtime checks the fields and writes the response, with
// the same code as `minnow serve`.

import type { RequestOptions } from "../client/openai-types.js";
import { invalidArgument, splitOptions, toJson } from "../rpc/arguments.js";
import type { RpcClient } from "../rpc/client.js";
import type { SpeechEndpoint, SpeechResponse } from "../rpc/protocol.js";
import { transcribeInFull } from "./transcribe.js";

/** `form` has the file, and each other field as a string, or as a list of them if it is repeated. */
async function answer(
  rpc: RpcClient,
  endpoint: SpeechEndpoint,
  { file, ...form }: Record<string, unknown>,
  signal: AbortSignal | undefined,
): Promise<SpeechResponse> {
  const fields = toJson(form);
  const options = await rpc.call("speechOptions", { endpoint, fields }, { signal });
  if (typeof file !== "object" || file === null) throw invalidArgument("file must be the audio file");
  const transcript = toJson(await transcribeInFull(rpc, file, options, signal));
  return rpc.call("speechResponse", { endpoint, fields, transcript }, { signal });
}

/** Answers the body of an HTTP request, for `Model.fetch`. */
export async function answerForm(
  rpc: RpcClient,
  endpoint: SpeechEndpoint,
  body: Response,
  signal: AbortSignal | undefined,
): Promise<SpeechResponse> {
  const form = await body.formData().catch(() => {
    throw invalidArgument('the body must be multipart/form-data, with the audio as its field "file"');
  });
  const fields = [...new Set(form.keys())].map((name) => {
    const values = form.getAll(name);
    return [name, values.length === 1 ? values[0] : values];
  });
  return answer(rpc, endpoint, Object.fromEntries(fields), signal);
}

/** `audio.transcriptions.create` and `audio.translations.create`, which write the fields as OpenAI's client does. */
export async function create(
  rpc: RpcClient,
  endpoint: SpeechEndpoint,
  request: object | undefined,
  options: RequestOptions | undefined,
): Promise<unknown> {
  const { file, ...rest } = { file: undefined, ...request };
  const toText = (value: unknown) => (typeof value === "object" ? toJson(value) : String(value));
  const fields = Object.entries(rest)
    .filter(([, value]) => value != null)
    .map(([name, value]) =>
      Array.isArray(value) ? [`${name}[]`, value.map(toText)] : [name, toText(value)],
    );
  const [signal] = splitOptions(options);
  const { contentType, body } = await answer(rpc, endpoint, { ...Object.fromEntries(fields), file }, signal);
  return contentType.startsWith("application/json") ? JSON.parse(body) : body;
}
