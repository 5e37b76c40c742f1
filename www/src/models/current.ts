// The model that the page has loaded, and the status line that reports on it.

import { load, type Model, type Progress } from "minnow-llm";
import { explain } from "../errors.js";
import { create, element, figure, megabytesOf, remember, styled } from "../page.js";
import { loadOptions } from "../settings.js";
import { type Choice, isStored, nameOf, processorOf, sourceOf } from "./describe.js";

const PHASES = { download: "Downloading", verify: "Verifying", load: "Loading" };

type State = "absent" | "loading" | "ready" | "lent" | "failed";

/** Fires `change` when `state` does. */
export class CurrentModel extends EventTarget {
  choice: Choice | undefined;
  model: Model | undefined;
  state: State = "absent";
  /** Runs before a model is freed, so that replies in progress can be saved. */
  beforeUnload = async () => {};
  readonly #bar = element("progress", HTMLProgressElement);
  readonly #cancel = element("cancel-load", HTMLButtonElement);
  #task = new AbortController();
  #loading: Promise<void> | undefined;
  #freeing: Promise<unknown> | undefined;

  constructor() {
    super();
    this.#cancel.onclick = () => this.cancel();
    this.#show("absent", "No model is loaded");
  }

  #show(state: State, title: string, detail = ""): void {
    const status = element("status", HTMLElement);
    const rest = styled("span", state === "failed" ? "error" : "", detail);
    status.replaceChildren(create("strong", title), styled("span", "separator", detail && " · "), rest);
    status.ariaBusy = `${state === "loading"}`;
    element("state", HTMLElement).dataset.state = state;
    this.#bar.hidden = this.#cancel.hidden = state !== "loading";
    if (state === this.state) return;
    this.state = state;
    this.dispatchEvent(new Event("change"));
  }

  /** Stops what was using the engine, and starts to free its model. Returns the next task's signal. */
  #takeOver(): AbortSignal {
    const { model } = this;
    this.#task.abort();
    this.#task = new AbortController();
    this.model = undefined;
    element("why", HTMLElement).textContent = "";
    if (model) this.#freeing = this.beforeUnload().then(() => model.dispose());
    return this.#task.signal;
  }

  async #load(choice: Choice, signal: AbortSignal): Promise<void> {
    const name = nameOf(choice);
    const onProgress = ({ phase, loaded, total }: Progress) => {
      Object.assign(this.#bar, { max: total, value: loaded });
      this.#show("loading", name, `${PHASES[phase]}: ${megabytesOf(loaded, total)}`);
    };
    this.#bar.removeAttribute("value");
    this.#show("loading", name, "Starting…");
    try {
      await this.#freeing;
      // Sharing a file would mean hashing it, and no other tab starts with one.
      const shared = typeof choice === "string";
      const { source, ...projector } = sourceOf(choice);
      const model = await load(source, { ...loadOptions(), ...projector, shared, signal, onProgress });
      const isKept = typeof choice === "string" && (await isStored(choice));
      if (signal.aborted) return await model.dispose();
      remember("model", isKept ? choice : null);
      this.model = model;
      const { info } = model;
      element("why", HTMLElement).textContent = info.fallbackReason ?? "";
      this.#show("ready", name, `Ready · ${processorOf(info)} · context of ${figure(info.contextLength)}`);
    } catch (error) {
      if (!signal.aborted) this.#show("failed", name, explain(error));
    }
  }

  /** Downloads the model if it must, so call it only for one that is stored or was asked for. */
  open(choice: Choice): void {
    this.choice = choice;
    this.#loading = this.#load(choice, this.#takeOver());
  }

  /** Unloads the model and forgets it, so that nothing loads it again by itself. */
  close(): void {
    this.#takeOver();
    this.choice = undefined;
    remember("model", null);
    this.#show("absent", "No model is loaded");
  }

  /** Cancels the load, or the work that the model was lent for. */
  cancel(): void {
    if (this.state === "lent") this.#task.abort();
    else this.close();
  }

  /**
   * Unloads the model while `work` runs a copy of its own, since two would double the memory. A load in
   * progress finishes first. If it is cancelled, `work` gets a signal that has aborted.
   */
  async lend(work: (choice: Choice, signal: AbortSignal) => Promise<void>): Promise<void> {
    const { choice } = this;
    const before = this.#task;
    if (!choice) return;
    await this.#loading;
    if (before.signal.aborted) return work(choice, before.signal);
    const signal = this.#takeOver();
    this.#show("lent", nameOf(choice), "Running the benchmark");
    await this.#freeing;
    await work(choice, signal);
    if (this.#task.signal === signal) this.open(choice);
  }
}
