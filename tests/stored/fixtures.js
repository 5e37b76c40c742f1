// What `record.js` stored with a release, and what the tests need to open it again.

import { cpSync, readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { tinyGguf } from "../gguf.js";
import { scratchFolder } from "../support.js";
import { TEXT_MODEL, tinyProjector } from "../vision-pair.js";

export const here = fileURLToPath(new URL(".", import.meta.url));
export const SITE = "https://models.example";

/** The seed of the tiny model at each source. */
export const SOURCES = {
  [`${SITE}/plain.gguf`]: "plain",
  [`${SITE}/get?token=a`]: "a",
  [`${SITE}/private.gguf?access_token=hunter2`]: "private",
  "hf:owner/repo": "hub",
};

export const GREEDY = { temperature: 0, maxTokens: 6, ignoreEos: true };

export const TRAINING_TEXT = "The minnow is a small fish. It swims in streams. ".repeat(30);
export const TRAINING = ["--rank", 1, "--steps", 400, "--context", 32, "--batch-tokens", 32, "--threads", 1];

/** A PNG file of a red pixel and a blue one. */
export const PICTURE = Buffer.from("iVBORw0KGgoAAAANSUhEUgAAAAIAAAABCAIAAAB7QOjdAAAADUlEQVR4nGP4zwAE/wEHAAH/4iOeWQAAAABJRU5ErkJggg==", "base64");

/** Writes the tiny vision model and the picture to a scratch folder, and returns their paths. */
export function visionFiles() {
  const folder = scratchFolder();
  const write = (name, bytes) => {
    writeFileSync(join(folder, name), bytes);
    return join(folder, name);
  };
  return {
    model: write("model.gguf", TEXT_MODEL),
    projector: write("mmproj.gguf", tinyProjector()),
    picture: write("picture.png", PICTURE),
  };
}

export function filesIn(folder) {
  const names = readdirSync(folder, { recursive: true });
  return names.filter((name) => statSync(join(folder, name)).isFile()).sort();
}

/**
 * Copies a release's fixtures to a scratch folder, and regenerates its tiny models there. Returns the folder,
 * and its notes.json.
 */
export function unpack(release) {
  const folder = scratchFolder();
  cpSync(join(here, release), folder, { recursive: true });
  const notes = JSON.parse(readFileSync(join(folder, "notes.json"), "utf8"));
  for (const [name, seed] of Object.entries(notes.models))
    writeFileSync(join(folder, name), tinyGguf({ seed }));
  return { folder, notes };
}
