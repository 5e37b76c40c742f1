// Loads the chosen model, and switches between the views.

import { load, type Model, type ModelInfo, type Progress, store } from "minnow-llm";
import { setUpBenchmark } from "./benchmark-view.js";
import { Chat } from "./chat.js";
import { type Choice, ModelsView, nameOf } from "./models-view.js";
import { workOffline } from "./offline.js";
import { describe, element, figure, megabytes, recall, remember } from "./page.js";
import { loadOptions, setUpSettings } from "./settings.js";

/** Where `npm start` serves its model. */
const LOCAL_MODEL = "models/SmolLM2-360M-Instruct-Q8_0.gguf";
const PHASES = { download: "Downloading", verify: "Verifying", load: "Loading" };

const bar = element("progress", HTMLProgressElement);
const status = element("status", HTMLElement);
const cancel = element("cancel-load", HTMLButtonElement);
const chat = new Chat();
const models = new ModelsView((next) => {
  location.hash = "chat";
  void open(next);
});

let choice: Choice | undefined;
let model: Model | undefined;
let loading: AbortController | undefined;

function showStatus(text: string, kind?: "busy" | "error"): void {
  status.textContent = text;
  status.classList.toggle("error", kind === "error");
  bar.hidden = kind !== "busy";
  cancel.hidden = kind !== "busy";
  status.ariaBusy = `${kind === "busy"}`;
}

function showProgress({ phase, loaded, total }: Progress): void {
  bar.max = total;
  bar.value = loaded;
  showStatus(`${PHASES[phase]}: ${megabytes(loaded)} of ${megabytes(total)}`, "busy");
}

function facts({ backend, gpuLayers, threads, contextLength }: ModelInfo): string[] {
  return [
    ...(backend === "cpu" ? [] : [`${gpuLayers} layers on WebGPU`]),
    ...(backend === "webgpu" ? [] : [`${threads} CPU thread${threads === 1 ? "" : "s"}`]),
    `context of ${figure(contextLength)}`,
  ];
}

async function unload(): Promise<void> {
  loading?.abort();
  showStatus("No model is loaded.");
  chat.use(undefined);
  const old = model;
  model = undefined;
  await old?.dispose();
}

/**
 * Remembers the model for the next visit, but only if the store lists its address unredacted, which means
 * that it has no secret. Returns whether it does.
 */
async function rememberIfListed(address: string): Promise<boolean> {
  const isListed = (await store.list()).some(({ source }) => source === address);
  remember("model", isListed ? address : null);
  return isListed;
}

async function open(next: Choice): Promise<void> {
  choice = next;
  const unloaded = unload();
  loading = new AbortController();
  const { signal } = loading;
  bar.removeAttribute("value");
  showStatus("Starting…", "busy");
  chat.use(undefined, true);
  try {
    await unloaded;
    model = await load(next, { ...loadOptions(), signal, onProgress: showProgress });
    showStatus(["Ready", nameOf(next), ...facts(model.info)].join(" · "));
    status.title = model.info.fallbackReason ?? "";
    element("why", HTMLElement).textContent = status.title;
    if (typeof next === "string")
      await rememberIfListed(next.startsWith("hf:") ? next : new URL(next, location.href).href);
  } catch (error) {
    if (signal.aborted) return;
    showStatus(describe(error), "error");
  }
  chat.use(model);
  void models.showStored();
}

function showView(): void {
  const view = document.getElementById(`${location.hash.slice(1)}-view`) ?? element("chat-view", HTMLElement);
  for (const section of document.querySelectorAll("section")) section.hidden = section !== view;
  for (const link of document.querySelectorAll<HTMLAnchorElement>("nav a"))
    link.ariaCurrent = `${link.hash}-view` === `#${view.id}` ? "page" : null;
  if (view.id === "models-view") void models.showStored();
}

/** Only a model that is on this device already starts by itself. */
async function firstChoice(): Promise<string | undefined> {
  const last = recall<string>("model");
  if (last && (await rememberIfListed(last))) return last;
  const answer = await fetch(LOCAL_MODEL, { method: "HEAD" }).catch(() => undefined);
  return answer?.ok && !answer.headers.get("content-type")?.includes("html") ? LOCAL_MODEL : undefined;
}

cancel.onclick = unload;
setUpSettings(() => choice && open(choice));
// The benchmark loads a copy of its own, and two would double the memory.
setUpBenchmark(async (run) => {
  const timed = choice;
  if (!timed) return void location.assign("#models");
  await unload();
  showStatus(`Timing ${nameOf(timed)}`);
  await run(timed, loadOptions().backend ?? "auto");
  if (choice === timed) void open(timed);
});
addEventListener("hashchange", showView);
showView();
showStatus("No model is loaded.");
workOffline(() => choice === undefined);

const first = new URLSearchParams(location.search).get("model") ?? (await firstChoice());
if (first && !choice) void open(first);
