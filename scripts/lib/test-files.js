// Where `npm test` puts what the tests use.

import { join } from "node:path";
import { llamaFolder } from "./models.js";
import { cacheFolder, executable, targetFolder } from "./shell.js";

const BUN_VERSION = "1.3.3";
const bunName = `@oven/bun-${process.platform}-${process.arch === "arm64" ? "aarch64" : process.arch}`;
export const BUN_PACKAGE = `${bunName}@${BUN_VERSION}`;
export const bunFolder = join(cacheFolder, `bun-${BUN_VERSION}`);

const DENO_VERSION = "2.9.10";
const denoName = "@deno/linux-arm64-glibc";
export const ARM_DENO_PACKAGE = `${denoName}@${DENO_VERSION}`;
export const armDenoFolder = join(cacheFolder, `deno-arm64-${DENO_VERSION}`);

export const testFiles = {
  command: join(targetFolder, "debug", executable("minnow")),
  models: join(targetFolder, "test-models"),
  kernels: join(targetFolder, "test-kernels"),
  armKernels: join(targetFolder, "test-kernels", "aarch64"),
  armDeno: join(armDenoFolder, "node_modules", denoName, "deno"),
  llama: llamaFolder,
  bun: join(bunFolder, "node_modules", bunName, "bin", "bun"),
};
