// What the page calls a model, and how it runs.

import { type ModelInfo, type StoredModel, store } from "minnow-llm";
import { figure } from "../page.js";

/** An absolute URL, an `hf:` name, or the files of one model. */
export type Choice = string | File[];

/** Separates a vision model's mmproj file, which `load` takes as an option, from the model's own. */
export function sourceOf(choice: Choice): { source: Choice; projector?: File } {
  if (typeof choice === "string" || choice.length < 2) return { source: choice };
  const projector = choice.find(({ name }) => /mmproj/i.test(name));
  return { source: choice.filter((file) => file !== projector), ...(projector && { projector }) };
}

/** The store lists a URL with its query redacted. */
function withoutQuery(address: string): string {
  return address.replace(/[?#].*/s, "");
}

function unescaped(address: string): string {
  try {
    return decodeURI(address);
  } catch {
    return address;
  }
}

export function nameOf(choice: Choice): string {
  const { source } = sourceOf(choice);
  const name = typeof source === "string" ? unescaped(withoutQuery(source)) : (source[0]?.name ?? "");
  return (name.split("/").pop() || name)
    .replace(/(-\d{5}-of-\d{5})?\.(gguf|bin)$|-GGUF/i, "")
    .replace(":", " ");
}

/** Makes a relative URL absolute, as the store lists it. */
export function toAddress(text: string): string {
  return text.startsWith("hf:") || !URL.canParse(text, location.href)
    ? text
    : new URL(text, location.href).href;
}

export function processorOf({ backend, gpuLayers, threads }: ModelInfo): string {
  const cpu = `${threads} CPU thread${threads === 1 ? "" : "s"}`;
  if (backend === "hybrid") return `${figure(gpuLayers)} layers on WebGPU, and ${cpu}`;
  return backend === "cpu" ? cpu : "WebGPU";
}

/** Whether this is the chosen model, or the same file with another query or shard number. */
export function mayBe({ source }: StoredModel, choice: Choice | undefined): boolean {
  const file = (address: string) => withoutQuery(address).replace(/-\d{5}-of-/, "-of-");
  return source !== undefined && typeof choice === "string" && file(source) === file(choice);
}

/** Whether the store lists exactly this address. It then has no secret, and loads with no download. */
export async function isStored(address: string): Promise<boolean> {
  return (await store.list()).some(({ source, isComplete }) => isComplete && source === address);
}
