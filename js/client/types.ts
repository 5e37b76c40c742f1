// The package's public types. Their doc comments are what users see in an editor.

export type * from "./types/content.js";
export type * from "./types/generate.js";
export type * from "./types/load.js";
export type * from "./types/model.js";
export type * from "./types/schema.js";
export type * from "./types/session.js";
export type * from "./types/speech.js";
export type * from "./types/store.js";
export type * from "./types/tuning.js";
