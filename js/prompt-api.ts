// minnow-llm/prompt-api: Chrome's Prompt API (`LanguageModel`), backed by a model of the app's choice.

import { hasLoader, isModel, LazyModel } from "./client/lazy-model.js";
import { inspect } from "./client/store.js";
import type { LoadOptions, Model, ModelSource, Progress } from "./client/types.js";
import {
  PARAMS,
  type Prompt,
  PromptSession,
  type SamplingMode,
  type SessionSampling,
  unsupported,
} from "./prompt-api/session.js";

export type {
  Prompt,
  PromptMessage,
  PromptOptions,
  PromptSession,
  SamplingMode,
} from "./prompt-api/session.js";

export interface CreateOptions {
  /**
   * Cannot be combined with `temperature` or `topK`. The default, `"balanced"`, uses the sampling parameters
   * in the model's file.
   */
  samplingMode?: SamplingMode;
  temperature?: number;
  topK?: number;
  initialPrompts?: Prompt;
  expectedInputs?: readonly { type: string; languages?: readonly string[] }[];
  expectedOutputs?: readonly { type: string; languages?: readonly string[] }[];
  /** Not supported. Use `tools` on a `Model`. */
  tools?: readonly never[];
  /** Gets a target of `downloadprogress` events, whose `loaded` goes from 0 to 1. */
  monitor?: (monitor: EventTarget & { ondownloadprogress?: ((event: Event) => unknown) | null }) => void;
  signal?: AbortSignal;
}

export interface LanguageModel {
  availability(
    options?: CreateOptions,
  ): Promise<"unavailable" | "downloadable" | "downloading" | "available">;
  create(options?: CreateOptions): Promise<PromptSession>;
  params(): Promise<typeof PARAMS>;
  /** Frees the model, unless it was given already loaded. Its sessions end with it. */
  unload(): Promise<void>;
}

const SAMPLING_MODES: Record<SamplingMode, SessionSampling["options"]> = {
  "most-predictable": { temperature: 0, topK: 1 },
  predictable: { temperature: 0.3, topK: 20 },
  balanced: {},
  creative: { temperature: 1.1, topK: 50 },
  "most-creative": { temperature: 1.4, topK: 64 },
};

function toSampling({ samplingMode: mode, temperature, topK }: CreateOptions): SessionSampling {
  if (mode !== undefined) {
    if (!Object.hasOwn(SAMPLING_MODES, mode))
      throw new TypeError(`samplingMode must be one of ${Object.keys(SAMPLING_MODES).join(", ")}`);
    if (temperature !== undefined || topK !== undefined)
      throw new TypeError("samplingMode cannot go with temperature or topK");
    return { mode, options: SAMPLING_MODES[mode] };
  }
  if (!((temperature ?? 0) >= 0 && (topK ?? 1) >= 1))
    throw new RangeError("temperature must be 0 or more, and topK 1 or more");
  const options = {
    ...(temperature != null && { temperature: Math.min(temperature, PARAMS.maxTemperature) }),
    ...(topK != null && { topK: Math.min(Math.floor(topK), PARAMS.maxTopK) }),
  };
  return { mode: "balanced", options };
}

function unsupportedFeature({
  expectedInputs = [],
  expectedOutputs = [],
  tools = [],
}: CreateOptions): string | undefined {
  const other = [...expectedInputs.filter(({ type }) => type !== "image"), ...expectedOutputs].find(
    ({ type }) => type !== "text",
  );
  return other ? `the type "${other.type}"` : tools.length > 0 ? "tools in this interface" : undefined;
}

function expectsImages({ expectedInputs = [] }: CreateOptions): boolean {
  return expectedInputs.some(({ type }) => type === "image");
}

/** Returns a function that dispatches `downloadprogress` with a fraction from 0 to 1, if it has increased. */
function progressReporter(monitor: CreateOptions["monitor"]): (loaded: number) => void {
  const target: Parameters<NonNullable<typeof monitor>>[0] = new EventTarget();
  monitor?.(target);
  let last = -1;
  return (loaded) => {
    if (!(loaded > last)) return;
    last = loaded;
    const event = Object.assign(new Event("downloadprogress"), { loaded, total: 1, lengthComputable: true });
    target.dispatchEvent(event);
    target.ondownloadprogress?.(event);
  };
}

/**
 * Creates an object with the interface of `LanguageModel`. Its sessions share one model, which the first of
 * them loads.
 */
export function createLanguageModel(source: ModelSource | Model, loadOptions?: LoadOptions): LanguageModel {
  const lazy = new LazyModel(source, loadOptions);
  return {
    async availability(options = {}) {
      if (unsupportedFeature(options)) return "unavailable";
      const needsImages = expectsImages(options);
      if (isModel(source) || lazy.state === "loaded")
        return needsImages && !(await lazy.get()).info.inputs.includes("image") ? "unavailable" : "available";
      if (lazy.state === "loading") return "downloading";
      if (hasLoader(source)) return "downloadable";
      const found = await inspect(source, loadOptions).catch(() => undefined);
      if (!found?.fits || (needsImages && !found.projectorBytes)) return "unavailable";
      return found.downloadBytes > 0 ? "downloadable" : "available";
    },

    async create(options = {}) {
      const { initialPrompts, signal } = options;
      const feature = unsupportedFeature(options);
      if (feature) throw unsupported(feature);
      const sampling = toSampling(options);
      const report = progressReporter(options.monitor);
      report(0);
      // It reaches 1 only when the model is ready.
      const onProgress = ({ phase, loaded, total }: Progress) =>
        phase === "download" && report((0.99 * loaded) / total);
      const model = await lazy.get({ signal, onProgress });
      if (expectsImages(options) && !model.info.inputs.includes("image"))
        throw unsupported("images on a model that has no projector");
      const session = new PromptSession(model, sampling, signal);
      report(1);
      await session.append(initialPrompts ?? [], signal && { signal });
      return session;
    },

    params: async () => ({ ...PARAMS }),
    unload: () => lazy.unload(),
  };
}
