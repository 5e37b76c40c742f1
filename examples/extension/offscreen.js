import { hostModel } from "./minnow/extension.js";

hostModel("hf:HuggingFaceTB/SmolLM2-360M-Instruct-GGUF:Q8_0", { contextLength: 2048 });
