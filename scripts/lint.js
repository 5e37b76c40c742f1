// `npm run lint`: formatters and linters on all code, and the type checker on the source.

import { prepare } from "./lib/build.js";
import { checkOtherSystems } from "./lib/checks.js";
import { run, runPackage, together } from "./lib/shell.js";

prepare();
run("cargo", ["fmt", "--all", "--check"]);
runPackage("@biomejs/biome/bin/biome", ["ci", "--error-on-warnings"]);
// Building type-checks the package and the playground.
await together(
  [new URL("lib/checks.js", import.meta.url), "lintRust"],
  [new URL("lib/build.js", import.meta.url), "buildPackage"],
);
// The benchmark imports from the built playground.
for (const project of ["scripts", "examples"]) runPackage("typescript/bin/tsc", ["--project", project]);
if (process.argv.includes("--other-systems")) checkOtherSystems();
