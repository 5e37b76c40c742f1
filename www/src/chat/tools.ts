// The tools that the chat offers. They reach nothing outside the page.

import type { ToolCall, ToolDefinition } from "minnow-llm";

const OPERATIONS: Record<string, (a: number, b: number) => number> = {
  add: (a, b) => a + b,
  subtract: (a, b) => a - b,
  multiply: (a, b) => a * b,
  divide: (a, b) => a / b,
};

export const TOOLS: ToolDefinition[] = [
  {
    name: "calculate",
    description: "Does arithmetic on two numbers.",
    parameters: {
      type: "object",
      properties: {
        a: { type: "number" },
        operation: { enum: Object.keys(OPERATIONS) },
        b: { type: "number" },
      },
      required: ["a", "operation", "b"],
      additionalProperties: false,
    },
  },
  { name: "clock", description: "Gives the date and the time." },
];

/** Constrained decoding has already made the arguments match their schema. */
export function runTool(call: ToolCall): string {
  if (call.name === "clock")
    return new Date().toLocaleString("en", { dateStyle: "full", timeStyle: "short" });
  const { a, operation, b } = call.arguments as { a: number; operation: string; b: number };
  return `${OPERATIONS[operation]?.(a, b)}`;
}
