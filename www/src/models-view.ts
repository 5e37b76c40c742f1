// The models view: says what a model will cost before it is fetched, and lists those that are stored.

import { type Inspection, inspect, type Source, type StoredModel, store } from "minnow-llm";
import { button, create, describe, element, megabytes, styled } from "./page.js";
import { loadOptions } from "./settings.js";

export type Choice = string | File[];

const PRESETS = [
  ["SmolLM2 360M", "Small and quick", "hf:HuggingFaceTB/SmolLM2-360M-Instruct-GGUF:Q8_0"],
  ["LFM2 350M", "The least to download", "hf:LiquidAI/LFM2-350M-GGUF:Q4_K_M"],
  ["Qwen3 0.6B", "Reasons, and calls tools", "hf:Qwen/Qwen3-0.6B-GGUF:Q8_0"],
  ["Gemma 3 1B", "For a laptop", "hf:ggml-org/gemma-3-1b-it-GGUF:Q4_K_M"],
  ["Llama 3.2 1B", "For a laptop; calls tools", "hf:bartowski/Llama-3.2-1B-Instruct-GGUF:Q4_K_M"],
  ["SmolLM2 1.7B", "The largest here", "hf:HuggingFaceTB/SmolLM2-1.7B-Instruct-GGUF:Q4_K_M"],
] as const;

export function nameOf(choice: Choice): string {
  const name = typeof choice === "string" ? choice.replace(/[?#].*/s, "") : (choice[0]?.name ?? "");
  return (name.split("/").pop() || name).replace(/(-\d{5}-of-\d{5})?\.gguf$|-GGUF/i, "").replace(":", " ");
}

function costs({ architecture, downloadBytes, memoryBytes, backend }: Inspection): string {
  const download = downloadBytes > 0 ? `${megabytes(downloadBytes)} to download` : "nothing to download";
  return [
    architecture,
    download,
    `${megabytes(memoryBytes)} of memory`,
    backend === "cpu" ? "CPU" : "WebGPU",
  ].join(" · ");
}

export class ModelsView {
  readonly #verdict = element("verdict", HTMLElement);
  readonly #open: (choice: Choice) => void;
  #checking: AbortController | undefined;

  constructor(open: (choice: Choice) => void) {
    this.#open = open;
    const address = element("source", HTMLInputElement);
    const picker = element("file", HTMLInputElement);
    const preset = ([name, hint, source]: (typeof PRESETS)[number]) => {
      const card = button(create("strong", name), "", () => this.#offer(source));
      card.append(styled("span", "note", hint));
      return card;
    };
    element("presets", HTMLElement).append(...PRESETS.map(preset));
    element("source-form", HTMLFormElement).onsubmit = (event) => {
      event.preventDefault();
      void this.#check(address.value.trim());
    };
    element("pick", HTMLButtonElement).onclick = () => picker.click();
    picker.onchange = () => {
      this.#checkFiles(picker.files);
      picker.value = "";
    };
    this.#acceptDrops();
  }

  #offer(source: string): void {
    element("source", HTMLInputElement).value = source;
    void this.#check(source);
  }

  #acceptDrops(): void {
    const hasFiles = (event: DragEvent) => event.dataTransfer?.types.includes("Files") ?? false;
    for (const type of ["dragover", "dragleave", "drop"] as const) {
      addEventListener(type, (event) => {
        if (!hasFiles(event)) return;
        event.preventDefault();
        document.body.classList.toggle("dropping", type === "dragover");
        if (type === "drop") this.#checkFiles(event.dataTransfer?.files);
      });
    }
  }

  #checkFiles(files: FileList | null | undefined): void {
    if (!files?.length) return;
    location.hash = "models";
    void this.#check([...files]);
  }

  #say(title: string, detail: HTMLElement, ...actions: HTMLElement[]): void {
    this.#verdict.replaceChildren(create("div", create("strong", title), detail), ...actions);
    this.#verdict.scrollIntoView({ block: "nearest" });
  }

  async #check(choice: Choice): Promise<void> {
    this.#checking?.abort();
    this.#checking = new AbortController();
    const { signal } = this.#checking;
    const name = nameOf(choice);
    this.#say(name, styled("p", "note", "Reading its header…"));
    try {
      const found = await inspect(choice as Source, { ...loadOptions(), signal });
      if (!found.fits) return this.#say(`${name} does not fit`, styled("p", "error", found.reason ?? ""));
      const start = button(found.downloadBytes > 0 ? "Download and chat" : "Load and chat", "primary", () => {
        this.#verdict.replaceChildren();
        this.#open(choice);
      });
      this.#say(`${name} fits`, styled("p", "note", costs(found)), start);
      start.focus();
    } catch (error) {
      if (!signal.aborted) this.#say(`${name} cannot be used`, styled("p", "error", describe(error)));
    }
  }

  #row({ id, source, bytes }: StoredModel): HTMLElement {
    const name = source ? nameOf(source) : "An unfinished download";
    const labelled = (verb: string, act: () => unknown) =>
      Object.assign(button(verb, "small", act), { ariaLabel: `${verb} ${name}` });
    const remove = () =>
      store.remove(id).then(
        () => this.showStored(),
        (error: unknown) => this.#say(`${name} was not removed`, styled("p", "error", describe(error))),
      );
    return create(
      "li",
      create("div", name, styled("p", "note", megabytes(bytes))),
      ...(source ? [labelled("Load", () => this.#open(source))] : []),
      labelled("Remove", remove),
    );
  }

  async showStored(): Promise<void> {
    const models = await store.list();
    const { modelBytes, isPersistent } = await store.usage();
    element("stored", HTMLElement).replaceChildren(...models.map((model) => this.#row(model)));
    element("usage", HTMLElement).textContent =
      models.length === 0
        ? "Nothing yet. A model that you download stays here, and works offline."
        : `${megabytes(modelBytes)} in all.${isPersistent ? "" : " The browser may clear it when the disk is short."}`;
  }
}
