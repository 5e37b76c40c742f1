// Set-up for the Node tests: an empty store, and a helper that loads models.

import { load } from "minnow-llm";
import { scratchFolder } from "../support.js";

process.env.MINNOW_CACHE = scratchFolder();

/** Loads a model for as long as the test runs. */
export async function using(t, ...args) {
  const model = await load(...args);
  t.after(model.dispose);
  return model;
}
