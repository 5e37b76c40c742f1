// The package as a user gets it: packed, installed outside the checkout, and put through each bundler.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { cpSync, mkdirSync, readdirSync, readFileSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { gzipSync } from "node:zlib";
import { buildSync } from "esbuild";
import { serve } from "../../scripts/lib/server.js";
import { root } from "../../scripts/lib/shell.js";
import { folders, openPage } from "../browser/support.js";
import { startServer } from "../programs.js";
import { modelPath, scratchFolder } from "../support.js";
import { look, TEXT_MODEL, tinyProjector } from "../vision-pair.js";
import { testReactExample } from "./react-example.js";

const apps = scratchFolder();
const env = {
  ...process.env,
  NEXT_TELEMETRY_DISABLED: "1",
  NEXT_IGNORE_INCORRECT_LOCKFILE: "1",
  MINNOW_CACHE: scratchFolder(),
};

function run(folder, program, ...args) {
  try {
    return execFileSync(program, args, { cwd: folder, env, encoding: "utf8", stdio: "pipe" });
  } catch ({ message, stdout }) {
    assert.fail(`${message}\n${stdout}`);
  }
}

const tool = (folder, name, ...args) =>
  run(join(apps, folder), join(apps, "node_modules", ".bin", name), ...args);
const QUIETLY = ["--ignore-scripts", "--no-audit", "--no-fund"];

cpSync(join(root, "tests", "package", "apps"), apps, { recursive: true });
// Some versions of npm run `prepare` even so, and that would rebuild dist/ under the other tests.
const stage = scratchFolder();
const manifest = JSON.parse(readFileSync(join(root, "package.json"), "utf8"));
for (const name of [...manifest.files.filter((name) => !name.startsWith("!")), "README.md"])
  cpSync(join(root, name), join(stage, name), { recursive: true });
writeFileSync(join(stage, "package.json"), JSON.stringify({ ...manifest, scripts: {} }));
const tarball = join(apps, run(stage, "npm", "pack", "--pack-destination", apps).trim());
run(apps, "npm", "install", ...QUIETLY, tarball);

test("publint and are-the-types-wrong find nothing, and no script evaluates text or names a CDN", () => {
  run(root, "npx", "publint", "--strict", tarball);
  run(root, "npx", "attw", "--profile", "esm-only", "--no-definitely-typed", tarball);
  const dist = join(apps, "node_modules", "minnow-llm", "dist");
  assert.deepEqual(readdirSync(join(dist, "worker")), ["main.js"]);
  for (const name of readdirSync(dist, { recursive: true }).filter((name) => name.endsWith(".js")))
    assert.doesNotMatch(
      readFileSync(join(dist, name), "utf8"),
      /\beval\(|new Function\(|["'`]https?:\/\//,
      name,
    );
});

test("Node runs it from the tarball", () => {
  const script = `import { load } from "minnow-llm";
    const model = await load(${JSON.stringify(modelPath("Q4_0"))});
    for await (const piece of model.stream("What is the capital of France?", { temperature: 0, maxTokens: 9 })) process.stdout.write(piece);`;
  assert.match(run(apps, process.execPath, "--input-type=module", "--eval", script), /Paris/);
});

/** Runs in the page, with the app's own `load`. */
async function lookAtPicture(files) {
  const [model, projector] = files.map((base64) => new Blob([Uint8Array.fromBase64(base64)]));
  const assetsUrl = new URLSearchParams(location.search).get("assets") ?? undefined;
  return look(await load(model, { projector, assetsUrl, threads: 1 }));
}

/** Chats, and then asks about a picture. Returns the paths that the page fetched for the chat. */
async function assertChats(t, url, threads) {
  const { page } = await openPage(t, { setUp: `globalThis.look = ${look}` });
  const responses = [];
  page.on("response", (response) => responses.push([new URL(response.url()).pathname, response.status()]));
  await page.goto(url);
  const result = await page.locator("body[data-result]").getAttribute("data-result", { timeout: 120_000 });
  assert.match(result, new RegExp(`^${threads} threads: .*Paris`));
  const paths = responses.map(([path]) => path);
  assert.doesNotMatch(paths.join(), /-media\b|image\b.*wasm/);
  const files = [TEXT_MODEL, tinyProjector()].map((file) => file.toString("base64"));
  assert.equal((await page.evaluate(lookAtPicture, files)).length, 3);
  assert.deepEqual(
    responses.filter(([path, status]) => status >= 400 && path !== "/favicon.ico"),
    [],
  );
  return paths;
}

/** Whether a build has the wasm modules in its scripts. Each begins with gzip's header, in base64. */
function embedsWasm(folder) {
  return readdirSync(join(apps, folder), { recursive: true })
    .filter((name) => name.endsWith(".js"))
    .some((name) => readFileSync(join(apps, folder, name), "utf8").includes("H4sIAAAA"));
}

async function assertSiteChats(t, folder, { isEmbedded = false, query = "" } = {}) {
  assert.equal(embedsWasm(folder), isEmbedded);
  const server = await serve({ folders: { ...folders, "/base/": join(apps, folder) } });
  t.after(server.close);
  return assertChats(t, `${server.origin}/base/${query}`, 2);
}

for (const [version, name] of [
  [7, "vite-7"],
  [8, "vite"],
]) {
  const vite = join(apps, "node_modules", name, "bin", "vite.js");

  test(`Vite ${version} builds it, under a base path`, async (t) => {
    run(join(apps, "vite"), process.execPath, vite, "build", "--base", "/base/");
    const paths = new Set(await assertSiteChats(t, "vite/dist"));
    // The app also uses a schema, which a chat does not.
    const files = [...paths].filter(
      (path) => path.startsWith("/base/assets/") && !/grammar.*wasm/.test(path),
    );
    const gzipped = (path) => gzipSync(readFileSync(join(apps, "vite", "dist", path.slice("/base/".length))));
    const bytes = files.reduce((sum, path) => sum + gzipped(path).length, 0);
    t.diagnostic(`a chat on the CPU fetches ${Math.round(bytes / 1000)} kB gzipped`);
    assert.ok(
      bytes <= 550_000 && files.some((path) => /relaxed-threads.*wasm/.test(path)),
      `${bytes} in ${files}`,
    );
  });

  test(`Vite ${version}'s development server runs it`, async (t) => {
    const served = join(apps, "vite", "public");
    mkdirSync(served);
    symlinkSync(folders["/models/"], join(served, "models"), "junction");
    t.after(() => rmSync(served, { recursive: true }));
    // With --force it does not reuse the dependencies that the other version has bundled.
    const argsFor = (port) => [vite, join(apps, "vite"), "--force", "--host", "127.0.0.1", "--port", port];
    const server = await startServer(process.execPath, argsFor, "/");
    t.after(server.close);
    // It sends no isolation headers unless it is told to.
    await assertChats(t, server.origin, 1);
  });
}

/** Bundles the app with esbuild, and returns the site's folder. */
function esbuildSite(name, options) {
  const outdir = join(apps, name);
  const entryPoints = [join(apps, "vite", "main.js")];
  assert.deepEqual(buildSync({ entryPoints, bundle: true, outdir, ...options }).warnings, []);
  const type = options.format === "esm" ? "module" : "text/javascript";
  writeFileSync(
    join(outdir, "index.html"),
    `<!doctype html><body><script type="${type}" src="main.js"></script>`,
  );
  return name;
}

test("esbuild bundles it into one script", async (t) => {
  await assertSiteChats(t, esbuildSite("esbuild-script", { minify: true }), { isEmbedded: true });
});

test("esbuild splits it into modules, of which a page fetches only those that it uses", async (t) => {
  const site = esbuildSite("esbuild-split", { format: "esm", splitting: true });
  const paths = await assertSiteChats(t, site, { isEmbedded: true });
  assert.deepEqual(
    paths.flatMap((path) => /wasm-(.*)-wasm/.exec(path)?.[1] ?? []),
    ["relaxed-threads", "grammar"],
  );
});

test("esbuild leaves the embedded files out on request, and assetsUrl finds a copy", async (t) => {
  const site = esbuildSite("esbuild-lean", { format: "esm", define: { "globalThis.MINNOW_EMBED": "false" } });
  await assertSiteChats(t, site, { query: "?assets=/dist" });
});

test("webpack builds it", async (t) => {
  assert.doesNotMatch(tool("webpack", "webpack", "--mode", "production", "--no-performance"), /WARNING/);
  writeFileSync(
    join(apps, "webpack", "dist", "index.html"),
    '<!doctype html><body><script src="main.js"></script>',
  );
  await assertSiteChats(t, "webpack/dist");
});

test("Next renders it on the server, and builds it under a base path", async (t) => {
  tool("next", "next", "build");
  assert.match(readFileSync(join(apps, "next", "out", "index.html"), "utf8"), /Rendered on the server/);
  await assertSiteChats(t, "next/out");
});

testReactExample({ apps });
