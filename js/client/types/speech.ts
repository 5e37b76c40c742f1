// The types of `Model.transcribe` and `Model.listen`.

/** One of the DOM's types, in a program that has them. */
type Dom<Name extends string> = typeof globalThis extends Record<Name, { prototype: infer T }> ? T : never;

/** Mono samples from -1 to 1, or one array for each channel. */
export interface AudioSamples {
  samples: Float32Array | readonly Float32Array[];
  /** In hertz. */
  sampleRate: number;
}

/** An audio file (a Blob or its bytes), an AudioBuffer, or samples. A bare `Float32Array` is mono, at 16 kHz. */
export type AudioInput = Blob | ArrayBuffer | Uint8Array | Float32Array | AudioSamples | Dom<"AudioBuffer">;

/** A MediaStream, whose first audio track is used, or the track itself. */
export type LiveAudio = Dom<"MediaStream"> | Dom<"MediaStreamTrack">;

interface SpeechOptions {
  /** The spoken language's code, such as `"en"`. By default it is detected. */
  language?: string;
  /** Whether to write English, whatever the spoken language. */
  translate?: boolean;
  /** Text that is taken to have come before the audio. It guides the spelling of names, and the style. */
  prompt?: string;
  /** From 0 to 1, for the first attempt at each window. Default: 0, which is greedy decoding. */
  temperature?: number;
  signal?: AbortSignal;
}

export interface ListenOptions extends SpeechOptions {
  /** The seconds of silence that end an utterance, from 0.2 to 10. Default: 0.7. */
  pause?: number;
  /** `false` gives only final text, which takes far less computing. */
  partials?: boolean;
}

export interface TranscribeOptions extends SpeechOptions {
  /** Gets each segment once its 30-second window has been transcribed. */
  onSegment?: (segment: Segment) => void;
  onProgress?: (progress: TranscribeProgress) => void;
}

/** In seconds of audio. */
export interface TranscribeProgress {
  loaded: number;
  /** It grows with `loaded` if the file does not state its length. */
  total: number;
}

export interface Segment {
  /** In seconds from the start of the audio. */
  start: number;
  end: number;
  text: string;
}

export interface Transcript {
  text: string;
  /** The code of the spoken language, or `null` if none was given and nothing was said. */
  language: string | null;
  /** The audio's length, in seconds. */
  duration: number;
  segments: Segment[];
}

export interface LiveText {
  /** One utterance, or as much of it as has been said. */
  text: string;
  /** Until it is true, the next piece replaces this one. */
  isFinal: boolean;
}

/** Leaving the loop stops the listening. It does not stop the track. */
export type LiveTranscript = ReadableStream<LiveText> & AsyncIterable<LiveText>;
