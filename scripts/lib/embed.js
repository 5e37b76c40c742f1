// Writes dist/embedded/: the worker and the wasm modules as JavaScript, for bundlers that copy no assets.

import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { gzipSync } from "node:zlib";

/**
 * Other bundlers place the real files, and must not emit these as well: webpack and Turbopack obey the
 * comment, and Vite drops the dead branch when it builds.
 * @param {Map<string, string>} modules Each module's name, by the path of the file that it holds.
 */
function listing(modules) {
  const entries = [...modules].map(
    ([path, name]) => `  "${path}": () => import(/* webpackIgnore: true */ "./${name}"),\n`,
  );
  const isLeftOut = "globalThis.MINNOW_EMBED === false || import.meta.env?.PROD";
  return `export const FILES = ${isLeftOut} ? {} : {\n${entries.join("")}};\n`;
}

/** @param {string} dist */
export async function embedWorker(dist) {
  // The scripts start before npm's packages are installed.
  const { buildSync } = await import("esbuild");
  const folder = join(dist, "embedded");
  const { EMBEDDED_ROOT } = await import(pathToFileURL(join(folder, "protocol.js")).href);
  /** @type {Map<string, string>} */
  const modules = new Map();
  /** @type {(path: string, text: string) => void} */
  const embed = (path, text) => {
    const name = `${path.replace(/\W/g, "-")}.js`;
    writeFileSync(join(folder, name), `export default ${JSON.stringify(text)};\n`);
    modules.set(path, name);
  };
  const { outputFiles } = buildSync({
    entryPoints: [join(dist, "worker", "main.js")],
    bundle: true,
    format: "esm",
    minify: true,
    define: { "import.meta.url": JSON.stringify(`${EMBEDDED_ROOT}worker/main.js`) },
    write: false,
  });
  embed("worker/main.js", outputFiles.map(({ text }) => text).join(""));
  // Only Node uses the image decoder.
  const isForPages = (/** @type {string} */ name) => name.endsWith(".wasm") && name !== "image-decoder.wasm";
  for (const name of readdirSync(join(dist, "wasm")).filter(isForPages))
    embed(`wasm/${name}`, gzipSync(readFileSync(join(dist, "wasm", name)), { level: 9 }).toString("base64"));
  writeFileSync(join(folder, "files.js"), listing(modules));
}
