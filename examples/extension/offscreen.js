// The offscreen document: hosts the model that the rest of the extension connects to.

import { hostModel } from "./minnow/extension.js";

hostModel("hf:HuggingFaceTB/SmolLM2-360M-Instruct-GGUF:Q8_0", { contextLength: 2048 });
