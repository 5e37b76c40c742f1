// `npm run lint [-- CHECK …]`: formatters and linters on all code, and the type checker on the source.

import { buildPackage, prepare } from "./lib/build.js";
import { checkMinimalBuilds, checkOtherSystems, clippy } from "./lib/rust-checks.js";
import { fail, run, runPackage } from "./lib/shell.js";

/** @type {Record<string, () => void | Promise<void>>} */
const CHECKS = {
  style() {
    run("cargo", ["fmt", "--all", "--check"]);
    runPackage("@biomejs/biome/bin/biome", ["ci", "--error-on-warnings"]);
  },
  clippy,
  minimal: checkMinimalBuilds,
  async types() {
    // Building type-checks the package and the playground, and the benchmark imports from both.
    await buildPackage();
    for (const project of ["scripts", "examples"]) runPackage("typescript/bin/tsc", ["--project", project]);
  },
};

const named = process.argv.slice(2).filter((name) => name !== "--other-systems");
const checks = (named.length > 0 ? named : Object.keys(CHECKS)).map(
  (name) => CHECKS[name] ?? fail(`there is no check "${name}"; there are ${Object.keys(CHECKS).join(", ")}`),
);

prepare();
for (const check of checks) await check();
if (process.argv.includes("--other-systems")) checkOtherSystems();
