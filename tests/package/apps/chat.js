import { load } from "minnow-llm";

async function chat() {
  const model = await load("/models/SmolLM2-135M-Instruct-Q4_0.gguf", {
    threads: 2,
    cache: false,
    shared: true,
    assetsUrl: new URLSearchParams(location.search).get("assets") ?? undefined,
  });
  const { text } = await model.generate("What is the capital of France?", {
    temperature: 0,
    regex: "[A-Za-z ]+\\.",
    maxTokens: 9,
  });
  return `${model.info.threads} threads: ${text}`;
}

export function show() {
  globalThis.load = load;
  chat()
    .catch(String)
    .then((text) => {
      document.body.dataset.result = text;
    });
}
