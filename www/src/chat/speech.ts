// Speech in the composer: dictation, and the transcription of a recording. Both add their text to the message.

import type { Model, Progress } from "minnow-llm";
import { explain } from "../errors.js";
import type { SpeechModel } from "../models/speech.js";
import { element, figure, megabytesOf } from "../page.js";
import { speechOptions } from "../settings.js";

type Task = (model: Model, signal: AbortSignal) => Promise<void>;

const MICROPHONE_PROBLEMS: Record<string, string> = {
  NotAllowedError: "The browser does not let this page use the microphone. Allow it in the site's settings.",
  NotFoundError: "This device has no microphone.",
};

/** A browser calls a WebM or MP4 file a video, even if it has only sound. It calls TypeScript a video too. */
export function isRecording({ type }: Blob): boolean {
  return /^(audio\/|video\/(webm|mp4|ogg|quicktime))/.test(type);
}

async function openMicrophone(): Promise<MediaStream> {
  if (!navigator.mediaDevices) throw new Error("The microphone needs a page that is served over HTTPS.");
  return navigator.mediaDevices.getUserMedia({ audio: true }).catch((error: Error) => {
    throw new Error(MICROPHONE_PROBLEMS[error.name] ?? `The microphone did not start (${error.message}).`);
  });
}

export class SpeechControls {
  readonly #prompt = element("prompt", HTMLTextAreaElement);
  readonly #dictate = element("dictate", HTMLButtonElement);
  readonly #cancel = element("cancel-speech", HTMLButtonElement);
  readonly #speech: SpeechModel;
  readonly #askForModel: () => void;
  #running: AbortController | undefined;
  /** What the user asked for before there was a speech model. */
  #postponed: Task | undefined;
  #microphone: MediaStream | undefined;

  constructor(speech: SpeechModel, askForModel: () => void) {
    this.#speech = speech;
    this.#askForModel = askForModel;
    const picker = element("recording-picker", HTMLInputElement);
    element("add-recording", HTMLButtonElement).onclick = () => picker.click();
    picker.onchange = () => {
      this.transcribe([...(picker.files ?? [])]);
      picker.value = "";
    };
    this.#dictate.onclick = () =>
      this.#microphone ? this.closeMicrophone() : this.#run((model, signal) => this.#listen(model, signal));
    this.#cancel.onclick = () => {
      this.#running?.abort();
      this.#dictate.focus();
    };
    // With nothing to do, the model is only fetched and loaded.
    speech.addEventListener("change", () => this.#run(this.#postponed ?? (async () => {})));
  }

  transcribe(files: File[]): void {
    void this.#run(async (model, signal) => {
      for (const file of files) {
        const title = `Transcribing ${file.name}`;
        this.#show(`${title}…`);
        const { text } = await model.transcribe(file, {
          ...speechOptions(),
          signal,
          onSegment: ({ text }) => this.#append(text),
          onProgress: ({ loaded, total }) =>
            this.#show(`${title}…`, `${figure(loaded)} of ${figure(total)} seconds`),
        });
        if (text === "") this.#warn(`No speech was found in ${file.name}.`);
      }
    });
  }

  /** What has been said so far is still transcribed. */
  closeMicrophone(): void {
    if (!this.#microphone) return;
    for (const track of this.#microphone.getTracks()) track.stop();
    this.#microphone = undefined;
    this.#dictate.ariaPressed = "false";
    this.#show("Finishing…");
  }

  async #listen(model: Model, signal: AbortSignal): Promise<void> {
    this.#show("Opening the microphone…");
    const microphone = await openMicrophone();
    try {
      signal.throwIfAborted();
      this.#microphone = microphone;
      this.#dictate.ariaPressed = "true";
      this.#show("Listening…");
      for await (const { text, isFinal } of model.listen(microphone, { ...speechOptions(), signal })) {
        element("speech-detail", HTMLElement).textContent = isFinal ? "" : text;
        if (isFinal) this.#append(text);
      }
    } finally {
      if (microphone === this.#microphone) this.closeMicrophone();
      for (const track of microphone.getTracks()) track.stop();
    }
  }

  /** One task runs at a time, and a new one cancels the last. */
  async #run(task: Task): Promise<void> {
    this.#running?.abort();
    this.closeMicrophone();
    const running = new AbortController();
    const { signal } = running;
    this.#running = running;
    this.#postponed = undefined;
    this.#warn("");
    const onProgress = ({ loaded, total }: Progress) =>
      this.#show("Loading the speech model…", megabytesOf(loaded, total));
    try {
      const model = await this.#speech.get(signal, onProgress);
      signal.throwIfAborted();
      if (model) return await task(model, signal);
      this.#postponed = task;
      this.#askForModel();
    } catch (error) {
      if (!signal.aborted) this.#warn(explain(error));
    } finally {
      if (this.#running === running) this.#show("");
    }
  }

  #append(text: string): void {
    const { value } = this.#prompt;
    if (text.trim() === "") return;
    const addition = (/\S$/.test(value) ? " " : "") + text.trim();
    this.#prompt.setRangeText(addition, value.length, value.length, "end");
    this.#prompt.scrollTop = this.#prompt.scrollHeight;
    this.#prompt.dispatchEvent(new Event("input"));
  }

  /** Screen readers announce the status, and not the detail, which changes too often. */
  #show(status: string, detail = ""): void {
    const line = element("speech-status", HTMLElement);
    if (line.textContent !== status) line.textContent = status;
    element("speech-detail", HTMLElement).textContent = detail;
    this.#cancel.hidden = status === "";
  }

  #warn(text: string): void {
    element("speech-error", HTMLElement).textContent = text;
  }
}
