// The types of `responses.create`.

import type { TokenWithAlternatives } from "./openai-types.js";

type Status = "in_progress" | "completed" | "incomplete";

interface OutputText {
  type: "output_text";
  text: string;
  annotations: never[];
  logprobs: TokenWithAlternatives[];
}

interface SummaryText {
  type: "summary_text";
  text: string;
}

/** It can go back into the next request's `input` as it is. */
export type ResponseItem = { id: string; status: Status } & (
  | { type: "message"; role: "assistant"; content: OutputText[] }
  | { type: "reasoning"; summary: SummaryText[] }
  | { type: "function_call"; call_id: string; name: string; arguments: string }
);

interface Snapshot {
  id: string;
  object: "response";
  /** Seconds since 1970. */
  created_at: number;
  model: string;
  status: Status;
  incomplete_details: { reason: "max_output_tokens" } | null;
  output: ResponseItem[];
}

/** The result of `responses.create`. */
export interface ModelResponse extends Snapshot {
  output_text: string;
  usage: {
    input_tokens: number;
    input_tokens_details: { cached_tokens: number; cache_write_tokens: number };
    output_tokens: number;
    output_tokens_details: { reasoning_tokens: number };
    total_tokens: number;
  };
}

type ItemEvent = { item_id: string; output_index: number } & (
  | {
      type: `response.${"output_text" | "reasoning_summary_text" | "function_call_arguments"}.delta`;
      delta: string;
    }
  | { type: `response.${"output_text" | "reasoning_summary_text"}.done`; text: string }
  | { type: "response.function_call_arguments.done"; name: string; arguments: string }
  | { type: `response.content_part.${"added" | "done"}`; part: OutputText }
  | { type: `response.reasoning_summary_part.${"added" | "done"}`; part: SummaryText }
);

/** One event of `responses.create` with `stream: true`. */
export type ResponseEvent = { sequence_number: number } & (
  | { type: "response.created" | "response.in_progress"; response: Snapshot }
  | { type: "response.completed" | "response.incomplete"; response: ModelResponse }
  | { type: `response.output_item.${"added" | "done"}`; output_index: number; item: ResponseItem }
  | ItemEvent
);
