// `npm run minnow -- ARGS`: builds the command and runs it.

import { spawnSync } from "node:child_process";
import { buildCommand } from "./lib/build.js";
import { useToolchain } from "./lib/toolchain.js";

useToolchain();
const result = spawnSync(buildCommand(), process.argv.slice(2), {
  stdio: "inherit",
  cwd: process.env.INIT_CWD,
});
process.exit(result.status ?? 1);
