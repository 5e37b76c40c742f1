// What the chat shows: messages, reasoning, tool calls and speed.

import type { GenerateOptions, Input, Model, Reply } from "minnow-llm";
import { codeBlock, markdownView } from "./markdown.js";
import { create, element, figure, styled } from "./page.js";

export class Transcript {
  readonly #scroller = element("scroller", HTMLElement);
  readonly #log = element("messages", HTMLElement);
  readonly #speed = element("speed", HTMLElement);

  clear(): void {
    this.#log.replaceChildren();
    this.#speed.textContent = "";
  }

  add(kind: "user" | "call code" | "note" | "error", text: string): void {
    this.#log.append(styled("p", kind, text));
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  /** Follows the end, unless the reader has scrolled away from it. */
  #grow(change: () => void): void {
    const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
    change();
    if (scrollHeight - scrollTop - clientHeight < 40) this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  /** Shows a reply as it comes. `onText` gets all its text so far. */
  async stream(
    model: Model,
    input: Input,
    options: GenerateOptions,
    onText: (text: string) => void,
  ): Promise<Reply> {
    const answer = styled("div", "assistant");
    const reasoning = styled("details", "reasoning", create("summary", "Reasoning"));
    const markdown = markdownView(answer);
    const startedAt = performance.now();
    let text = "";
    let firstAt = 0;
    let pieces = 0;
    const count = () => {
      const now = performance.now();
      firstAt ||= now;
      // Almost every piece is one token. The exact figure follows with the reply.
      const rate = pieces > 0 ? ` · ${figure((1000 * pieces) / (now - firstAt), 1)} tokens/s` : "";
      this.#speed.textContent = `First token ${figure(firstAt - startedAt)} ms${rate}`;
      pieces++;
    };
    const onReasoning = (piece: string) => {
      if (!reasoning.isConnected) answer.before(reasoning);
      this.#grow(() => reasoning.append(piece));
      count();
    };
    this.#grow(() => this.#log.append(answer));
    // A screen reader then reads the answer once, when it is whole.
    this.#log.ariaBusy = "true";
    this.#speed.textContent = "Reading the prompt…";
    try {
      const stream = model.stream(input, { ...options, onReasoning });
      for await (const piece of stream) {
        text += piece;
        onText(text);
        this.#grow(() => (options.schema ? answer.replaceChildren(codeBlock(text, "json")) : markdown(text)));
        count();
      }
      const reply = await stream.reply;
      if ("json" in reply)
        this.#grow(() => answer.replaceChildren(codeBlock(JSON.stringify(reply.json, null, 2), "json")));
      this.#showTotals(reply);
      return reply;
    } catch (error) {
      this.#speed.textContent = "";
      throw error;
    } finally {
      this.#log.ariaBusy = "false";
      if (text === "") answer.remove();
    }
  }

  #showTotals({ timings, usage, finishReason, droppedMessages }: Reply): void {
    this.#speed.textContent = [
      `First token ${figure(timings.firstTokenMs)} ms`,
      `${figure(timings.decodeTokensPerSecond, 1)} tokens/s`,
      `${figure(usage.promptTokens)} read${usage.cachedTokens > 0 ? `, ${figure(usage.cachedTokens)} from the cache` : ""}`,
      ...(finishReason === "length" ? ["out of tokens"] : []),
      ...(droppedMessages ? [`the oldest ${droppedMessages} messages no longer fit`] : []),
    ].join(" · ");
  }
}
