// `Model.listen`: cuts live audio into utterances at its pauses, and transcribes each.
//
// Final text comes first. The model works on partial text only when it has nothing else to do, and the app has
// read all that came before.

import type { StreamWriter } from "../client/stream.js";
import type { ListenOptions, LiveText } from "../client/types.js";
import { ensureKnownOptions, invalidArgument, splitOptions, toJson } from "../rpc/arguments.js";
import type { RpcClient } from "../rpc/client.js";
import { MinnowError, messageOf } from "../rpc/errors.js";
import { withAnySignal } from "../rpc/signals.js";
import { AudioWorker } from "./audio-worker.js";
import { splitText, takeBatch } from "./backlog.js";
import { capture } from "./microphone.js";
import { fromChannels } from "./recordings.js";
import { concat, SAMPLE_RATE, totalLength } from "./samples.js";
import { DECODING_OPTIONS } from "./transcribe.js";
import { ensureAccepted, transcribeWindows } from "./windows.js";

const TICK_MS = 100;
const DEFAULT_PAUSE_SECONDS = 0.7;
const [MIN_PAUSE_SECONDS, MAX_PAUSE_SECONDS] = [0.2, 10];

/** An utterance gets new partial text once it has grown by this much. */
const PARTIAL_STEP_SAMPLES = SAMPLE_RATE;

/** A device that is this far behind is slower than speech, and would never catch up. */
const MAX_BACKLOG_SECONDS = 120;

interface Settings {
  /** For the runtime. */
  decoding: object;
  pause: number;
  partials: boolean;
}

class Listener {
  readonly #rpc: RpcClient;
  readonly #settings: Settings;
  readonly #stream: StreamWriter<LiveText>;
  readonly #signal: AbortSignal;
  readonly #worker: AudioWorker;
  /** What has been captured since the last tick, in runs of one sample rate. A headset may change its rate. */
  readonly #captured: { blocks: Float32Array[]; sampleRate: number }[] = [];
  readonly #backlog: Float32Array[] = [];
  #isBusy = false;
  #partialPass: AbortController | undefined;
  /** The current utterance's length at its last partial pass. */
  #partialSamples = 0;
  /** The partial text that the app has, if no final text has replaced it. */
  #shown = "";

  /** `signal` must abort once `run` has settled, which ends any work that is left. */
  constructor(rpc: RpcClient, settings: Settings, stream: StreamWriter<LiveText>, signal: AbortSignal) {
    this.#rpc = rpc;
    this.#settings = settings;
    this.#stream = stream;
    this.#signal = signal;
    this.#worker = new AudioWorker(rpc.assetsUrl, signal);
    signal.addEventListener("abort", () => this.#worker.close());
  }

  /** `fail` gets the error of any work in the background, and must abort the signal with it. */
  async run(track: MediaStreamTrack, fail: (error: unknown) => void): Promise<void> {
    const overload = new AbortController();
    let isCapturing = true;
    withAnySignal([this.#signal, overload.signal], (signal) =>
      capture(track, (samples, sampleRate) => this.#keep(samples, sampleRate), signal),
    ).then(() => {
      isCapturing = false;
    }, fail);
    await ensureAccepted(this.#rpc, toJson(this.#settings.decoding), this.#signal);

    for (let hasEnded = false; !hasEnded || this.#isBusy; ) {
      await this.#tick();
      if (!hasEnded) {
        hasEnded = !isCapturing;
        await this.#cutCaptured(hasEnded);
      }
      if (totalLength(this.#backlog) > MAX_BACKLOG_SECONDS * SAMPLE_RATE) overload.abort();
      const wantsPartial = !hasEnded && this.#settings.partials && this.#stream.isDrained();
      if (this.#isBusy || !(this.#backlog.length > 0 || wantsPartial)) continue;
      this.#isBusy = true;
      (this.#backlog.length > 0 ? this.#finalPass() : this.#tryPartialPass()).then(() => {
        this.#isBusy = false;
      }, fail);
    }
    this.#withdrawPartial();
    if (!overload.signal.aborted) return;
    // A stream that fails drops what has not been read.
    while (!this.#stream.isDrained()) await this.#tick();
    const message = `the model fell ${MAX_BACKLOG_SECONDS} seconds behind the speech, so listening has stopped; load a smaller model`;
    throw new MinnowError("busy", message);
  }

  async #tick(): Promise<void> {
    await new Promise((resolve) => setTimeout(resolve, TICK_MS));
    this.#signal.throwIfAborted();
    // While nobody speaks, no call would report it.
    if (this.#rpc.closedError) throw this.#rpc.closedError;
  }

  #keep(samples: Float32Array, sampleRate: number): void {
    const last = this.#captured.at(-1);
    if (last?.sampleRate === sampleRate) last.blocks.push(samples);
    else this.#captured.push({ blocks: [samples], sampleRate });
  }

  async #cutCaptured(isLast: boolean): Promise<void> {
    const runs = this.#captured.splice(0);
    const pieces = [];
    for (const run of runs)
      pieces.push(
        await this.#worker.resample(concat(run.blocks), run.sampleRate, isLast && run === runs.at(-1)),
      );
    const ended = await this.#worker.cut(concat(pieces), this.#settings.pause, isLast);
    if (ended.length === 0) return;
    this.#backlog.push(...ended);
    this.#partialSamples = 0;
    // An utterance's first partial text is let through, or a slow device would never show any.
    if (this.#shown) this.#partialPass?.abort();
  }

  #transcribe(samples: Float32Array, options: object, signal: AbortSignal) {
    const recording = fromChannels([samples], SAMPLE_RATE, this.#worker);
    return transcribeWindows(this.#rpc, recording, toJson(options), signal);
  }

  #emit(text: string, isFinal: boolean): void {
    this.#shown = isFinal ? "" : text;
    this.#stream.onText({ text, isFinal });
  }

  /** What was taken for speech turned out to be none, so its partial text must not stay. */
  #withdrawPartial(): void {
    this.#partialSamples = 0;
    if (this.#shown) this.#emit("", true);
  }

  async #finalPass(): Promise<void> {
    const batch = takeBatch(this.#backlog);
    const transcript = await this.#transcribe(batch.samples, this.#settings.decoding, this.#signal);
    for (const text of splitText(transcript, batch)) this.#emit(text, true);
    if (this.#shown) this.#withdrawPartial();
  }

  async #tryPartialPass(): Promise<void> {
    const samples = await this.#worker.currentUtterance();
    if (samples.length < this.#partialSamples) this.#withdrawPartial();
    if (samples.length < this.#partialSamples + PARTIAL_STEP_SAMPLES) return;
    const pass = new AbortController();
    this.#partialPass = pass;
    this.#partialSamples = samples.length;
    try {
      const { text } = await withAnySignal([this.#signal, pass.signal], (signal) =>
        this.#transcribe(samples, { ...this.#settings.decoding, fallback: false }, signal),
      );
      if (text !== "" && text !== this.#shown) this.#emit(text, false);
    } catch (error) {
      if (!pass.signal.aborted) throw error;
    }
  }
}

function audioTrackOf(audio: unknown): MediaStreamTrack {
  const tracks = (audio as MediaStream | undefined)?.getAudioTracks?.() ?? [audio as MediaStreamTrack];
  const track = tracks.find((track) => track?.readyState === "live") ?? tracks[0];
  if (track?.kind !== "audio")
    throw invalidArgument("listen takes a MediaStream that has an audio track, or such a track");
  return track;
}

export async function listen(
  rpc: RpcClient,
  audio: unknown,
  given: ListenOptions | undefined,
  stream: StreamWriter<LiveText>,
): Promise<void> {
  const [ownSignal, { pause = DEFAULT_PAUSE_SECONDS, partials = true, ...decoding }] = splitOptions(given);
  ensureKnownOptions(decoding, [...DECODING_OPTIONS, "pause", "partials", "signal"]);
  if (!(typeof pause === "number" && pause >= MIN_PAUSE_SECONDS && pause <= MAX_PAUSE_SECONDS))
    throw invalidArgument(
      `pause must be from ${MIN_PAUSE_SECONDS} to ${MAX_PAUSE_SECONDS} seconds, not ${toJson(pause)}`,
    );
  if (typeof partials !== "boolean") throw invalidArgument("partials must be true or false");
  const track = audioTrackOf(audio);
  const end = new AbortController();
  const fail = (error: unknown) =>
    end.abort(
      error instanceof MinnowError
        ? error
        : new MinnowError("backend-unavailable", `cannot read the audio track (${messageOf(error)})`),
    );
  await withAnySignal([ownSignal, stream.signal, end.signal], (signal) =>
    new Listener(rpc, { decoding, pause, partials }, stream, signal)
      .run(track, fail)
      .finally(() => end.abort()),
  );
}
