// Where `npm test` puts what the tests use.

import { join } from "node:path";
import { llamaFolder } from "./models.js";
import { cacheFolder, executable, targetFolder } from "./shell.js";

const BUN_VERSION = "1.3.3";
const bunName = `@oven/bun-${process.platform}-${process.arch === "arm64" ? "aarch64" : process.arch}`;
export const BUN_PACKAGE = `${bunName}@${BUN_VERSION}`;
export const bunFolder = join(cacheFolder, `bun-${BUN_VERSION}`);

export const testFiles = {
  command: join(targetFolder, "debug", executable("minnow")),
  models: join(targetFolder, "test-models"),
  kernels: join(targetFolder, "test-kernels"),
  armKernels: join(targetFolder, "test-kernels", "aarch64"),
  llama: llamaFolder,
  bun: join(bunFolder, "node_modules", bunName, "bin", "bun"),
};
