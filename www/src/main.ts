// Loads the chosen model, and switches between the views.

import { load, type Model, type Progress, type Source } from "minnow-llm";
import type { Backend } from "./benchmark.js";
import { setUpBenchmark } from "./benchmark-view.js";
import { Chat } from "./chat.js";
import { describe, element, figure, megabytes } from "./page.js";

/** Where `npm start` serves its model. */
const DEFAULT_MODEL = "models/SmolLM2-360M-Instruct-Q8_0.gguf";
const PHASES = { download: "Downloading", verify: "Verifying", load: "Loading" };

const address = element("source", HTMLInputElement);
const picker = element("file", HTMLInputElement);
const backends = element("backend", HTMLSelectElement);
const bar = element("progress", HTMLProgressElement);
const status = element("status", HTMLElement);
const chat = new Chat();

let source: Source = new URLSearchParams(location.search).get("model") ?? DEFAULT_MODEL;
let model: Model | undefined;
let loading: AbortController | undefined;

function showStatus(text: string, isError = false): void {
  status.textContent = text;
  status.classList.toggle("error", isError);
}

function showProgress({ phase, loaded, total }: Progress): void {
  bar.max = total;
  bar.value = loaded;
  showStatus(`${PHASES[phase]}: ${megabytes(loaded)} of ${megabytes(total)}`);
}

async function unload(): Promise<void> {
  loading?.abort();
  bar.hidden = true;
  showStatus("");
  chat.use(undefined);
  const old = model;
  model = undefined;
  await old?.dispose();
}

async function open(next: Source): Promise<void> {
  source = next;
  const unloaded = unload();
  loading = new AbortController();
  const { signal } = loading;
  bar.hidden = false;
  bar.removeAttribute("value");
  showStatus("Starting…");
  try {
    await unloaded;
    model = await load(next, { backend: backends.value as Backend, signal, onProgress: showProgress });
    const { architecture, parameters, backend, gpuLayers, threads, simd, contextLength, fallbackReason } =
      model.info;
    const facts = [
      `${architecture}, ${figure(parameters / 1e6)}M parameters`,
      ...(backend === "cpu" ? [] : [`${gpuLayers} layers on WebGPU`]),
      ...(backend === "webgpu" ? [] : [`${threads} thread(s), ${simd}`]),
      `context of ${figure(contextLength)}`,
    ];
    showStatus(["Ready", ...facts, ...(fallbackReason ? [fallbackReason] : [])].join(" · "));
    chat.use(model);
  } catch (error) {
    if (signal.aborted) return;
    showStatus(describe(error), true);
  }
  bar.hidden = true;
}

function showView(): void {
  const view = location.hash === "#benchmark" ? "benchmark" : "chat";
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== `${view}-view`;
  for (const link of document.querySelectorAll("a"))
    link.ariaCurrent = link.hash === `#${view}` ? "page" : null;
}

element("source-form", HTMLFormElement).onsubmit = (event) => {
  event.preventDefault();
  void open(address.value.trim());
};
backends.onchange = () => void open(source);
element("pick", HTMLButtonElement).onclick = () => picker.click();
picker.onchange = () => {
  const files = [...(picker.files ?? [])];
  picker.value = "";
  if (files.length === 0) return;
  address.value = "";
  address.placeholder = files.map((file) => file.name).join(", ");
  void open(files);
};

// The benchmark loads a copy of its own, and two would double the memory.
setUpBenchmark(async (run) => {
  const timed = source;
  await unload();
  await run(timed, backends.value as Backend);
  if (source === timed) await open(timed);
});

addEventListener("hashchange", showView);
showView();
address.value = source;
void open(source);
