export { type ErrorCode, MinnowError } from "./errors.js";
export { load } from "./load.js";
export type { ChatCompletion, ChatCompletionChunk, Completion, Embeddings } from "./openai-types.js";
export { sessions } from "./saved-sessions.js";
export { inspect, store } from "./store.js";
export type * from "./types.js";
