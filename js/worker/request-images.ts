// Turns a request's images into the pictures that the engine takes.

import { MinnowError } from "../rpc/errors.js";
import { fromDataUrl, type SentImage } from "../rpc/images.js";
import type { PromptArgument } from "../rpc/protocol.js";
import type { Host, Loaded } from "./loading.js";
import { preparePicture } from "./pictures.js";

/** A conversation sends its images again with each turn, so this many bytes of the latest pictures are kept. */
const KEPT_BYTES = 32 << 20;

/** Wasm memory never shrinks. It is hundreds of tiles, and more than a context holds. */
const MAX_REQUEST_BYTES = 256 << 20;

/** Moves the images out of a body in OpenAI's shape, and leaves "picture:N" as each one's URL. */
export function withOpenAiImages<T extends PromptArgument>(request: T): T {
  if (!request.input.includes('"image_url"')) return request;
  const images: SentImage[] = [];
  const take = (holder: Record<string, unknown> | undefined, key: string) => {
    const image = holder?.[key];
    if (holder && typeof image === "string") holder[key] = `picture:${images.push({ image }) - 1}`;
  };
  let body: { messages?: unknown; input?: unknown } | null;
  try {
    body = JSON.parse(request.input);
  } catch {
    // The runtime says what is wrong with it.
    return request;
  }
  for (const message of [body?.messages ?? body?.input].flat())
    for (const part of [Object(message).content].flat())
      if (part?.type === "image_url" || part?.type === "input_image") {
        take(part, "image_url");
        take(part.image_url, "url");
      }
  if (images.length === 0) return request;
  const options = { ...JSON.parse(request.options), imageTokens: Object(body).image_tokens };
  return { ...request, input: JSON.stringify(body), options: JSON.stringify(options), images };
}

export class Pictures {
  readonly #loaded: Loaded;
  /** By preprocessing and image. The least recently used comes first. */
  readonly #kept = new Map<string, Uint8Array>();
  #keptBytes = 0;
  #onProjector: (() => void) | undefined;

  /** `onProjector` is called once, when the projector is first used. */
  constructor(loaded: Loaded, onProjector: () => void) {
    this.#loaded = loaded;
    this.#onProjector = onProjector;
  }

  /** It stops early once `isWanted` is false, and does not touch the engine after that. */
  async prepare(
    { images = [], options }: PromptArgument,
    isWanted: () => boolean,
    report: Host["report"],
  ): Promise<Uint8Array[]> {
    // A bad URL is refused before any projector is fetched.
    const files = images.map(({ image }) => (typeof image === "string" ? fromDataUrl(image) : image));
    await this.#loaded.ensureProjector(report);
    if (!isWanted()) return [];
    this.#onProjector?.();
    this.#onProjector = undefined;
    // The runtime refuses any other value when it reads the options.
    const most = JSON.parse(options)?.imageTokens;
    const preprocessing = this.#loaded.engine.preprocessing(
      Number.isInteger(most) && most > 0 ? Math.min(most, 2 ** 30) : undefined,
    );
    const pictures: Uint8Array[] = [];
    let bytes = 0;
    for (const [index, file] of files.entries()) {
      if (!isWanted()) break;
      const id = images[index]?.id;
      const key = id && `${preprocessing} ${id}`;
      const picture = (key && this.#kept.get(key)) || (await preparePicture(file, preprocessing));
      if (key) this.#keep(key, picture);
      bytes += picture.length;
      if (bytes > MAX_REQUEST_BYTES)
        throw new MinnowError("context-overflow", `${files.length} images are too many for one request`);
      pictures.push(picture);
    }
    return pictures;
  }

  #keep(key: string, picture: Uint8Array): void {
    if (!this.#kept.delete(key)) this.#keptBytes += picture.length;
    this.#kept.set(key, picture);
    for (const [oldest, { length }] of this.#kept) {
      if (this.#keptBytes <= KEPT_BYTES) break;
      this.#kept.delete(oldest);
      this.#keptBytes -= length;
    }
  }
}
