import { type Input, type Message, MinnowError, type Model, type Reply } from "minnow-llm";
import { create, describe, element, figure } from "./page.js";

export class Chat {
  readonly #log = element("messages", HTMLElement);
  readonly #prompt = element("prompt", HTMLTextAreaElement);
  readonly #send = element("send", HTMLButtonElement);
  readonly #stop = element("stop", HTMLButtonElement);
  readonly #speed = element("speed", HTMLElement);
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
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      form.requestSubmit();
    };
    this.#stop.onclick = () => this.#answering?.abort();
    element("clear", HTMLButtonElement).onclick = () => {
      this.#answering?.abort();
      this.#history = [];
      this.#log.replaceChildren();
      this.#speed.textContent = "";
    };
  }

  use(model: Model | undefined): void {
    this.#answering?.abort();
    this.#model = model;
    this.#send.disabled = !model;
  }

  #add(kind: "user" | "assistant" | "reasoning" | "error", text: string): HTMLElement {
    const paragraph = create("p", text);
    paragraph.className = kind;
    this.#log.append(paragraph);
    this.#log.scrollTop = this.#log.scrollHeight;
    return paragraph;
  }

  #setAnswering(controller: AbortController | undefined): void {
    this.#answering = controller;
    this.#send.hidden = controller !== undefined;
    this.#stop.hidden = controller === undefined;
  }

  async #ask(): Promise<void> {
    const [model, history, content] = [this.#model, this.#history, this.#prompt.value.trim()];
    if (!model || this.#answering || content === "") return;
    const controller = new AbortController();
    const question: Message = { role: "user", content };
    this.#setAnswering(controller);
    this.#prompt.value = "";
    this.#add("user", content);
    const answer = this.#add("assistant", "");
    try {
      this.#showTotals(
        await this.#stream(model, [...history, question], answer, controller.signal).catch(
          (error: unknown) => {
            // A model without a chat template can still continue a text.
            if (!(error instanceof MinnowError && error.code === "template")) throw error;
            answer.before(this.#add("error", "This model cannot chat, so it continues your text."));
            return this.#stream(model, { prompt: content }, answer, controller.signal);
          },
        ),
      );
    } catch (error) {
      if (!controller.signal.aborted) {
        this.#add("error", describe(error));
        this.#prompt.value ||= content;
      }
    }
    if (answer.textContent) history.push(question, { role: "assistant", content: answer.textContent });
    else answer.remove();
    this.#setAnswering(undefined);
  }

  async #stream(model: Model, input: Input, answer: HTMLElement, signal: AbortSignal): Promise<Reply> {
    let reasoning: HTMLElement | undefined;
    const onReasoning = (piece: string) => {
      if (!reasoning) {
        reasoning = this.#add("reasoning", "");
        answer.before(reasoning);
        this.#speed.textContent = "Reasoning…";
      }
      reasoning.append(piece);
    };
    const stream = model.stream(input, { signal, onReasoning });
    const startedAt = performance.now();
    let [firstAt, pieces] = [0, 0];
    this.#speed.textContent = "Reading the prompt…";
    for await (const piece of stream) {
      const isAtEnd = this.#log.scrollHeight - this.#log.scrollTop - this.#log.clientHeight < 40;
      answer.append(piece);
      if (isAtEnd) this.#log.scrollTop = this.#log.scrollHeight;
      const now = performance.now();
      firstAt ||= now;
      // Almost every piece is one token. The exact figure follows with the reply.
      const rate = pieces > 0 ? ` · ${figure((1000 * pieces) / (now - firstAt), 1)} tokens/s` : "";
      this.#speed.textContent = `First token ${figure(firstAt - startedAt)} ms${rate}`;
      pieces++;
    }
    return stream.reply;
  }

  #showTotals({ timings, usage, finishReason }: Reply): void {
    this.#speed.textContent = [
      `First token ${figure(timings.firstTokenMs)} ms`,
      `${figure(timings.decodeTokensPerSecond, 1)} tokens/s`,
      `prompt of ${figure(usage.promptTokens)} (${figure(usage.cachedTokens)} cached) at ${figure(timings.prefillTokensPerSecond)} tokens/s`,
      ...(finishReason === "length" ? ["the context is full"] : []),
    ].join(" · ");
  }
}
