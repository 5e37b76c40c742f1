// minnow-llm: the package's main entry point. Start reading at `load`, in client/load.ts.

export { load } from "./client/load.js";
export type { ModelResponse, ResponseEvent, ResponseItem } from "./client/openai-response-types.js";
export type {
  ChatCompletion,
  ChatCompletionChunk,
  Completion,
  Embeddings,
  VerboseTranscription,
} from "./client/openai-types.js";
export { inspect, store } from "./client/store.js";
export type * from "./client/types.js";
export { type ErrorCode, MinnowError } from "./rpc/errors.js";
export { sessions } from "./storage/saved-sessions.js";
