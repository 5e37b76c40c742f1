// `npm start`: builds everything, gets a model, and serves the playground.

import { buildCommand, buildPackage, prepare } from "./lib/build.js";
import { convertSmolLM2, modelFolder } from "./lib/models.js";
import { serve } from "./lib/server.js";
import { fail } from "./lib/shell.js";

/** A browser keeps the model for one origin, so the port is the same each time if it can be. */
const USUAL_PORT = 8080;

prepare();
await buildPackage();
convertSmolLM2(buildCommand(), "360M", "Q8_0");

const folders = { "/models/": modelFolder };
const { origin } = await serve({ folders, port: Number(process.env.PORT || USUAL_PORT) }).catch((error) =>
  process.env.PORT ? fail(`cannot listen on port ${process.env.PORT}: ${error.message}`) : serve({ folders }),
);
console.log(`Minnow is ready at ${origin}/ (Ctrl+C stops it)`);
