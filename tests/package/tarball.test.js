// The package as a user gets it: packed, installed outside the checkout, and put through each bundler.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { cpSync, mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { serve } from "../../scripts/lib/server.js";
import { root } from "../../scripts/lib/shell.js";
import { folders, openPage } from "../browser/support.js";
import { startServer } from "../programs.js";
import { modelName, modelPath, scratchFolder } from "../support.js";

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
for (const name of [...manifest.files, "README.md"])
  cpSync(join(root, name), join(stage, name), { recursive: true });
writeFileSync(join(stage, "package.json"), JSON.stringify({ ...manifest, scripts: {} }));
const tarball = join(apps, run(stage, "npm", "pack", "--pack-destination", apps).trim());
run(apps, "npm", "install", ...QUIETLY, tarball);

test("publint and are-the-types-wrong find nothing, and no script evaluates text or names a CDN", () => {
  run(root, "npx", "publint", "--strict", tarball);
  run(root, "npx", "attw", "--profile", "esm-only", "--no-definitely-typed", tarball);
  const dist = join(apps, "node_modules", "minnow-llm", "dist");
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

async function assertChats(t, url, threads) {
  const { page } = await openPage(t);
  await page.goto(url);
  const result = await page.locator("body[data-result]").getAttribute("data-result", { timeout: 120_000 });
  assert.match(result, new RegExp(`^${threads} threads: .*Paris`));
}

async function assertSiteChats(t, folder) {
  const server = await serve({ folders: { ...folders, "/base/": join(apps, folder) } });
  t.after(server.close);
  await assertChats(t, `${server.origin}/base/`, 2);
}

test("Vite builds it, under a base path", async (t) => {
  tool("vite", "vite", "build", "--base", "/base/");
  await assertSiteChats(t, "vite/dist");
});

test("Vite's development server runs it", async (t) => {
  const models = join(apps, "vite", "public", "models");
  mkdirSync(models, { recursive: true });
  cpSync(modelPath("Q4_0"), join(models, modelName("Q4_0")));
  const vite = join(apps, "node_modules", "vite", "bin", "vite.js");
  const server = await startServer(
    process.execPath,
    (port) => [vite, join(apps, "vite"), "--host", "127.0.0.1", "--port", port],
    "/",
  );
  t.after(server.close);
  // It sends no isolation headers unless it is told to.
  await assertChats(t, server.origin, 1);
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
