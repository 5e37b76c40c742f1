// The speech model, which is loaded beside the chat model when it is first needed.

import { load, type Model, type Progress } from "minnow-llm";
import { recall, remember } from "../page.js";
import { loadOptions } from "../settings.js";
import { type Choice, isStored } from "./describe.js";

export const DEFAULT_SPEECH_MODEL = "hf:ggerganov/whisper.cpp/ggml-base-q8_0.bin";

const KEY = "speech-models";

/** The stored models that have been used for speech, the latest first. The store does not know their kinds. */
export function speechSources(): string[] {
  return recall<string[]>(KEY) ?? [];
}

/** Fires `change` when a model is chosen. */
export class SpeechModel extends EventTarget {
  choice: Choice | undefined;
  #model: Model | undefined;

  choose(choice: Choice): void {
    this.close();
    this.choice = choice;
    this.dispatchEvent(new Event("change"));
  }

  /** Unloads the model and forgets it, so that nothing downloads it again by itself. */
  close(): void {
    void this.#model?.dispose();
    this.#model = this.choice = undefined;
  }

  /** Resolves to `undefined` if none has been chosen, and none that was used before is still stored. */
  async get(signal: AbortSignal, onProgress: (progress: Progress) => void): Promise<Model | undefined> {
    if (this.#model) return this.#model;
    const [last] = speechSources();
    if (!this.choice && last && (await isStored(last))) this.choice = last;
    const { choice } = this;
    if (!choice) return undefined;
    const { backend = "auto" } = loadOptions();
    const model = await load(choice, { backend, signal, onProgress });
    if (choice !== this.choice) return model.dispose().then(() => undefined);
    this.#model = model;
    if (typeof choice === "string" && (await isStored(choice)))
      remember(KEY, [...new Set([choice, ...speechSources()])]);
    return model;
  }
}
