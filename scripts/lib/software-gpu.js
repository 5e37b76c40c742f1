// Gives the native tests a Vulkan adapter on any Linux machine: Mesa's lavapipe.

import { existsSync, readdirSync } from "node:fs";
import { join } from "node:path";
import { cacheFolder } from "./shell.js";
import { condaInstall } from "./toolchain.js";

/** Older versions end long loops early, without a word. */
const MESA = "26";

/** For this process and those that it starts. `MINNOW_TEST_GPU=system` keeps the machine's own adapter. */
export function useSoftwareGpu() {
  if (process.platform !== "linux" || process.env.MINNOW_TEST_GPU === "system") return;
  const prefix = join(cacheFolder, `lavapipe-${MESA}`);
  const drivers = join(prefix, "share", "vulkan", "icd.d");
  if (!existsSync(drivers) && !condaInstall(prefix, [`mesa-lavapipe=${MESA}`])) return;
  Object.assign(process.env, {
    VK_ICD_FILENAMES: join(drivers, readdirSync(drivers)[0] ?? ""),
    // Compiling is nearly all of its work here, and these two halve that.
    GALLIVM_PERF: "nopt",
    LP_NATIVE_VECTOR_WIDTH: "128",
  });
}
