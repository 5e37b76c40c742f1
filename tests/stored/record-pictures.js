// Stores a session that holds a picture, with the package and with the command. `record.js` runs it too.
//
//     node tests/stored/record-pictures.js COMMIT

import { mkdirSync, rmSync } from "node:fs";
import { join } from "node:path";
import { load } from "minnow-llm";
import { minnowJson } from "../command/support.js";
import { GREEDY, here, PICTURE, visionFiles } from "./fixtures.js";

const target = join(here, process.argv[2], "pictures");
rmSync(target, { recursive: true, force: true });
mkdirSync(target, { recursive: true });
const { model, projector, picture } = visionFiles();

// Node's store has the same format as a browser's.
process.env.MINNOW_CACHE = target;
const loaded = await load(model, { projector, threads: 1 });
const content = [
  { type: "image", image: new Blob([PICTURE], { type: "image/png" }) },
  { type: "text", text: "What is this?" },
];
await loaded.session({ persist: "photos" }).generate({ role: "user", content }, GREEDY);
await loaded.dispose();

const flags = ["--projector", projector, "--image", picture, "--session", join(target, "chat.json")];
await minnowJson("run", model, "What is this?", ...flags, "--temperature", 0, "--max-tokens", 6);
