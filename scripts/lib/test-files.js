// Where `npm test` puts what the tests use.

import { join } from "node:path";
import { llamaFolder } from "./models.js";
import { root } from "./shell.js";

export const testFiles = {
  command: join(root, "target", "debug", process.platform === "win32" ? "minnow.exe" : "minnow"),
  models: join(root, "target", "test-models"),
  kernels: join(root, "target", "test-kernels"),
  llama: llamaFolder,
};
