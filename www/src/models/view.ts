// The Models view: says what a model will cost before it is fetched, and lists those that are stored.

import { type Inspection, inspect, type StoredModel, store } from "minnow-llm";
import { explain, explainText } from "../errors.js";
import {
  button,
  create,
  element,
  megabytes,
  onSubmit,
  recall,
  remember,
  STORAGE_PREFIX,
  styled,
} from "../page.js";
import { loadOptions } from "../settings.js";
import type { CurrentModel } from "./current.js";
import { type Choice, isStored, mayBe, nameOf, sourceOf, toAddress } from "./describe.js";
import { DEFAULT_SPEECH_MODEL, type SpeechModel, speechSources } from "./speech.js";

/** Where `npm start` serves its model. */
const LOCAL_MODEL = toAddress("models/SmolLM2-360M-Instruct-Q8_0.gguf");

const PRESETS = [
  ["SmolLM2 360M", "Small and quick", "hf:HuggingFaceTB/SmolLM2-360M-Instruct-GGUF:Q8_0"],
  ["LFM2 350M", "The least to download", "hf:LiquidAI/LFM2-350M-GGUF:Q4_K_M"],
  ["Qwen3 0.6B", "Reasons, and calls tools", "hf:Qwen/Qwen3-0.6B-GGUF:Q8_0"],
  ["SmolVLM 256M", "Reads pictures", "hf:ggml-org/SmolVLM-256M-Instruct-GGUF:Q8_0"],
  ["Gemma 3 1B", "For a laptop", "hf:ggml-org/gemma-3-1b-it-GGUF:Q4_K_M"],
  ["Llama 3.2 1B", "For a laptop; calls tools", "hf:bartowski/Llama-3.2-1B-Instruct-GGUF:Q4_K_M"],
  ["SmolLM2 1.7B", "The largest here", "hf:HuggingFaceTB/SmolLM2-1.7B-Instruct-GGUF:Q4_K_M"],
  ["Whisper base", "For dictation and recordings", DEFAULT_SPEECH_MODEL],
] as const;

function costs({ architecture, downloadBytes, memoryBytes, backend }: Inspection): string {
  return [
    downloadBytes > 0 ? `${megabytes(downloadBytes)} to download` : "nothing to download",
    `${megabytes(memoryBytes)} of memory`,
    `${architecture} on ${backend === "cpu" ? "the CPU" : "WebGPU"}`,
  ].join(" · ");
}

/** Some hosts answer every unknown path with their home page. */
async function hasLocalModel(): Promise<boolean> {
  const answer = await fetch(LOCAL_MODEL, { method: "HEAD" }).catch(() => undefined);
  return answer?.ok === true && !answer.headers.get("content-type")?.includes("html");
}

/** Once another choice has been made, a reload must not bring back the model that the link named. */
function forgetLink(): void {
  const url = new URL(location.href);
  url.searchParams.delete("model");
  history.replaceState(null, "", url);
}

export class ModelsView {
  readonly #verdict = element("verdict", HTMLElement);
  readonly #address = element("source", HTMLInputElement);
  readonly #removals = new BroadcastChannel(`${STORAGE_PREFIX}removals`);
  readonly #current: CurrentModel;
  readonly #speech: SpeechModel;
  readonly #showChat: () => void;
  #checking: AbortController | undefined;

  constructor(current: CurrentModel, speech: SpeechModel, showChat: () => void) {
    this.#current = current;
    this.#speech = speech;
    this.#showChat = showChat;
    const picker = element("file", HTMLInputElement);
    element("presets", HTMLElement).append(
      ...PRESETS.map(([name, hint, source]) => this.#card(name, hint, source)),
    );
    onSubmit(element("source-form", HTMLFormElement), () =>
      this.offer(toAddress(this.#address.value.trim())),
    );
    element("pick", HTMLButtonElement).onclick = () => picker.click();
    picker.onchange = () => {
      if (picker.files?.length) void this.offer([...picker.files]);
      picker.value = "";
    };
    this.#removals.onmessage = ({ data }) => this.#release(data);
    current.addEventListener("change", () => this.showStored());
  }

  #card(name: string, hint: string, source: string, className = ""): HTMLElement {
    const card = button(create("strong", name), className, () => {
      this.#address.value = source;
      return this.offer(source);
    });
    card.append(" ", create("small", hint));
    return card;
  }

  /**
   * Picks the model to start with. Nothing is downloaded unasked, except on the first visit to a server on
   * this very machine.
   */
  async start(): Promise<void> {
    const linked = new URLSearchParams(location.search).get("model");
    const last = recall<string | null>("model");
    const isServed = hasLocalModel().then((isServed) => {
      const card = this.#card(nameOf(LOCAL_MODEL), "The local model, from this site", LOCAL_MODEL, "local");
      if (isServed) element("presets", HTMLElement).prepend(card);
      return isServed;
    });
    if (linked) return this.openIfStored(toAddress(linked));
    const isFirstOnLoopback =
      last === undefined && /^(localhost|127\.0\.0\.1|\[::1\])$/.test(location.hostname);
    const first =
      last && (await isStored(last)) ? last : isFirstOnLoopback && (await isServed) && LOCAL_MODEL;
    if (!first || this.#current.choice) return;
    remember("model", last ?? null);
    this.#current.open(first);
  }

  /** Loads a model that needs no download. For any other, it shows the cost and waits. */
  async openIfStored(choice: Choice): Promise<void> {
    if (typeof choice !== "string" || (await isStored(choice))) return this.#current.open(choice);
    location.hash = "models";
    await this.offer(choice);
  }

  /** A speech model joins the chat model, and any other replaces it. */
  #choose(choice: Choice, isForSpeech: boolean): void {
    forgetLink();
    this.#checking?.abort();
    this.#verdict.replaceChildren();
    if (isForSpeech) this.#speech.choose(choice);
    else this.#current.open(choice);
    this.#showChat();
  }

  #say(title: string, detail: HTMLElement, ...actions: HTMLElement[]): void {
    this.#verdict.replaceChildren(create("div", create("strong", title), detail), ...actions);
    this.#verdict.scrollIntoView({ block: "nearest" });
  }

  /** Reads only the model's header, and says what loading it would cost. */
  async offer(choice: Choice): Promise<void> {
    this.#checking?.abort();
    this.#checking = new AbortController();
    const { signal } = this.#checking;
    const name = nameOf(choice);
    this.#say(name, styled("p", "note", "Reading its header…"));
    try {
      const { source, ...projector } = sourceOf(choice);
      const found = await inspect(source, { ...loadOptions(), ...projector, signal });
      if (!found.fits)
        return this.#say(`${name} does not fit`, styled("p", "error", explainText(found.reason ?? "")));
      const isForSpeech = found.architecture === "whisper";
      const verb = `${found.downloadBytes > 0 ? "Download" : "Load"} ${isForSpeech ? "for speech" : "and chat"}`;
      const start = button(verb, "primary", () => this.#choose(choice, isForSpeech));
      // Anyone can make a link, so it says where the file comes from.
      const host = typeof choice === "string" && URL.canParse(choice) ? new URL(choice).host : "";
      this.#say(`${name} fits`, styled("p", "note", costs(found), host && ` · from ${host}`), start);
      start.focus();
    } catch (error) {
      if (!signal.aborted) this.#say(`${name} cannot be used`, styled("p", "error", explain(error)));
    }
  }

  /**
   * Stops using a model that is being removed. A download in progress would hold its files' lock, and a change
   * of settings, or taking over from another tab, would fetch them again.
   */
  #release(stored: StoredModel): void {
    if (mayBe(stored, this.#speech.choice)) this.#speech.close();
    if (!mayBe(stored, this.#current.choice)) return;
    forgetLink();
    this.#current.close();
  }

  async #remove(stored: StoredModel, name: string): Promise<void> {
    this.#removals.postMessage(stored);
    this.#release(stored);
    try {
      await store.remove(stored.id);
    } catch (error) {
      this.#say(`${name} was not removed`, styled("p", "error", explain(error)));
    }
    await this.showStored();
  }

  #row(stored: StoredModel): HTMLElement {
    const { source, bytes, isComplete } = stored;
    const { choice, state } = this.#current;
    const name = source ? nameOf(source) : "An unfinished download";
    const isInUse = source === choice && state !== "failed";
    const isForSpeech = source === DEFAULT_SPEECH_MODEL || speechSources().includes(source ?? "");
    const labelled = (verb: string, act: () => unknown) =>
      Object.assign(button(verb, "small", act), { ariaLabel: `${verb} ${name}` });
    const size = isComplete ? megabytes(bytes) : `Unfinished, with ${megabytes(bytes)} so far`;
    const start = isInUse
      ? styled("span", "badge", state === "loading" ? "Loading" : "In use")
      : source && labelled(isComplete ? "Load" : "Resume", () => this.#choose(source, isForSpeech));
    return styled(
      "li",
      "row",
      create("div", create("strong", name), styled("p", "note", size)),
      source && start ? start : "",
      labelled("Remove", () => this.#remove(stored, name)),
    );
  }

  async showStored(): Promise<void> {
    const [models, { modelBytes, isPersistent }] = await Promise.all([store.list(), store.usage()]);
    element("stored", HTMLElement).replaceChildren(...models.map((model) => this.#row(model)));
    element("usage", HTMLElement).textContent =
      models.length === 0
        ? "Nothing yet. A model that you download stays here, and works offline."
        : `${megabytes(modelBytes)} in all.${isPersistent ? "" : " The browser may clear it when the disk is short."}`;
  }
}
