export const CHAT_MODEL = "hf:HuggingFaceTB/SmolLM2-360M-Instruct-GGUF:Q8_0";
export const EMBEDDING_MODEL = "hf:second-state/All-MiniLM-L6-v2-Embedding-GGUF:Q8_0";

export const SYSTEM = "Answer the user's question. If passages are given, use them.";
export const SAMPLING = { temperature: 0, maxTokens: 256 };
