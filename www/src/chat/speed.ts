// The line below the composer that says how fast a reply is.

import type { Reply } from "minnow-llm";
import { figure } from "../page.js";

/** Returns a function to call for each piece of a reply, which gives the speed so far. */
export function liveSpeed(): () => string {
  const startedAt = performance.now();
  let firstAt = 0;
  let pieces = 0;
  return () => {
    const now = performance.now();
    firstAt ||= now;
    // Almost every piece is one token. The exact figure follows with the reply.
    const rate = now > firstAt ? ` · ${figure((1000 * pieces) / (now - firstAt), 1)} tokens/s` : "";
    pieces++;
    return `First token ${figure(firstAt - startedAt)} ms${rate}`;
  };
}

export function totalSpeed({ timings, usage, finishReason, droppedMessages }: Reply): string {
  return [
    `First token ${figure(timings.firstTokenMs)} ms`,
    `${figure(timings.decodeTokensPerSecond, 1)} tokens/s`,
    `${figure(usage.promptTokens)} read${usage.cachedTokens > 0 ? `, ${figure(usage.cachedTokens)} cached` : ""}`,
    ...(finishReason === "length" ? ["out of tokens"] : []),
    ...(droppedMessages ? [`the oldest ${droppedMessages} messages no longer fit`] : []),
  ].join(" · ");
}
