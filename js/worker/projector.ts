// Decides which projector (a vision model's mmproj file) goes with a model, and when it is fetched.

import { MinnowError } from "../rpc/errors.js";
import type { LoadRequest, SourceConfig } from "../rpc/protocol.js";
import { projectorKey } from "../storage/layout.js";
import type { Bindings } from "./module.js";

/** What is known of a model once its files have been found. */
export interface FoundModel {
  /** Its id in the store, if it is stored. */
  id?: string | undefined;
  /** Whether its repository on the hub has a projector. */
  hasProjector?: boolean | undefined;
}

/** A projector that the app asked for is fetched at load. One that was only found waits for the first picture. */
export function projectorSource(
  { model, projector }: LoadRequest,
  { id, hasProjector }: FoundModel,
  bindings: Bindings,
): SourceConfig | undefined {
  if (!(projector ?? hasProjector)) return undefined;
  const isOwn = typeof projector !== "object";
  const source = isOwn ? { ...model, cacheKey: id && projectorKey(id) } : projector;
  if (source.files.kind !== "hub") return source;
  return { ...source, files: { kind: "hub", name: bindings.hubProjectorName(source.files.name, isOwn) } };
}

export function noProjector(): MinnowError {
  return new MinnowError(
    "unsupported-model",
    "the model takes no images; load a vision model with its mmproj file as `projector`",
  );
}
