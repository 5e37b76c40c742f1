// The chat view: takes a message, and runs the turn with any tool calls.

import { type GenerateOptions, type Message, MinnowError, type Model } from "minnow-llm";
import { describe, element } from "./page.js";
import { replyOptions, schema, systemPrompt } from "./settings.js";
import { runTool, TOOLS } from "./tools.js";
import { Transcript } from "./transcript.js";

/** A small model may call tools for ever. */
const MAX_TOOL_ROUNDS = 3;

export class Chat {
  readonly #transcript = new Transcript();
  readonly #prompt = element("prompt", HTMLTextAreaElement);
  readonly #mode = element("mode", HTMLSelectElement);
  readonly #send = element("send", HTMLButtonElement);
  readonly #stop = element("stop", HTMLButtonElement);
  readonly #starters = element("starters", HTMLElement);
  #history: Message[] = [];
  #model: Model | undefined;
  #answering: AbortController | undefined;

  constructor() {
    const form = element("composer", HTMLFormElement);
    form.onsubmit = (event) => {
      event.preventDefault();
      void this.#ask();
    };
    this.#prompt.onkeydown = (event) => {
      if (event.key === "Escape") this.#answering?.abort();
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      form.requestSubmit();
    };
    for (const starter of this.#starters.querySelectorAll("button")) {
      starter.onclick = () => {
        this.#prompt.value = starter.textContent;
        this.#mode.value = starter.dataset.mode ?? "text";
        form.requestSubmit();
      };
    }
    this.#stop.onclick = () => this.#answering?.abort();
    element("clear", HTMLButtonElement).onclick = () => {
      this.#answering?.abort();
      this.#history = [];
      this.#transcript.clear();
    };
  }

  use(model: Model | undefined, isLoading = false): void {
    this.#answering?.abort();
    this.#model = model;
    this.#send.disabled = !model;
    this.#starters.hidden = !model;
    element("choose", HTMLElement).hidden = model !== undefined || isLoading;
  }

  #setAnswering(controller: AbortController | undefined): void {
    // The control that had the focus is about to be hidden.
    if (document.activeElement?.matches("#send, #stop, #starters *")) this.#prompt.focus();
    this.#answering = controller;
    this.#send.hidden = controller !== undefined;
    this.#stop.hidden = controller === undefined;
  }

  async #ask(): Promise<void> {
    const model = this.#model;
    const history = this.#history;
    const content = this.#prompt.value.trim();
    if (!model || this.#answering || content === "") return;
    const controller = new AbortController();
    const turn = [{ role: "user", content }] as Message[];
    this.#setAnswering(controller);
    this.#prompt.value = "";
    this.#transcript.add("user", content);
    try {
      const options = { ...replyOptions(), signal: controller.signal };
      await this.#answer(model, history, turn, options).catch((error: unknown) => {
        if (!(error instanceof MinnowError && error.code === "template") || this.#mode.value !== "text")
          throw error;
        this.#transcript.add("note", "This model cannot chat, so it continues your text.");
        return this.#transcript.stream(model, { prompt: content }, options, () => {});
      });
    } catch (error) {
      if (!controller.signal.aborted) {
        this.#transcript.add("error", describe(error));
        this.#prompt.value ||= content;
      }
    }
    if (turn.at(-1)?.role === "assistant") history.push(...turn);
    this.#setAnswering(undefined);
  }

  /** Adds to `turn` as it goes, so that a reply that is stopped keeps what it has said. */
  async #answer(model: Model, history: Message[], turn: Message[], options: GenerateOptions): Promise<void> {
    const mode = this.#mode.value;
    // A schema constrains the answer, but the model sees it only if the prompt has it.
    const instruction =
      mode === "json" ? `Answer with JSON that fits this schema: ${JSON.stringify(schema())}` : "";
    const content = `${systemPrompt()}\n\n${instruction}`.trim();
    const system: Message[] = content ? [{ role: "system", content }] : [];
    for (let round = 0; ; round++) {
      const messages = [...system, ...history, ...turn];
      const at = turn.length;
      const request: GenerateOptions = {
        ...options,
        overflow: "drop-oldest",
        ...(mode === "json" && { schema: schema() }),
        ...(mode === "tools" && { tools: TOOLS, toolChoice: round < MAX_TOOL_ROUNDS ? "auto" : "none" }),
      };
      const { text, toolCalls } = await this.#transcript.stream(model, messages, request, (content) => {
        turn[at] = { role: "assistant", content };
      });
      if (!toolCalls) return;
      turn[at] = { role: "assistant", content: text, toolCalls };
      for (const call of toolCalls) {
        const result = runTool(call);
        this.#transcript.add("call code", `${call.name}(${JSON.stringify(call.arguments)}) → ${result}`);
        turn.push({ role: "tool", content: result, toolCallId: call.id });
      }
    }
  }
}
