// The page's code for speech, which a text chat does not fetch: see client/on-demand.ts.

export { listen } from "./listen.js";
export { answerForm, create } from "./openai.js";
export { transcribe } from "./transcribe.js";
