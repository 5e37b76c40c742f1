// `npm start`: builds what the playground needs first, gets a model, and serves the page.

import { prepare } from "./lib/build.js";
import { buildOnRequest } from "./lib/late-modules.js";
import { modelFolder } from "./lib/models.js";
import { serve } from "./lib/server.js";
import { fail, say, together } from "./lib/shell.js";

/** A browser keeps the model for one origin, so the port is the same each time if it can be. */
const USUAL_PORT = 8080;

/** What a chat in Chrome or Firefox fetches. Any other module is built when a page asks for it. */
const FIRST_MODULES = ["relaxed-threads", "gpu"];

const builds = new URL("lib/build.js", import.meta.url);

say("step 1 of 3: installing npm packages and the Rust toolchain");
prepare();

say(
  "step 2 of 3: building the wasm modules, and beside them downloading and converting SmolLM2-360M-Instruct",
);
await together(
  [builds, "buildPackage", FIRST_MODULES],
  [new URL("lib/models.js", import.meta.url), "makePlaygroundModel"],
);

say("step 3 of 3: starting the server");
const site = { folders: { "/models/": modelFolder }, intercept: buildOnRequest };
const { origin } = await serve({ ...site, port: Number(process.env.PORT || USUAL_PORT) }).catch((error) =>
  process.env.PORT ? fail(`cannot listen on port ${process.env.PORT}: ${error.message}`) : serve(site),
);
console.log(`Minnow is ready at ${origin}/ (Ctrl+C stops it)`);
