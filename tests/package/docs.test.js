// Type-checks the manual's examples against the package, and follows its links.

import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { test } from "node:test";
import { root } from "../../scripts/lib/shell.js";

const pages = [
  "README.md",
  "CHANGELOG.md",
  "CONTRIBUTING.md",
  ...readdirSync(join(root, "docs")).map((name) => join("docs", name)),
]
  .filter((name) => name.endsWith(".md"))
  .map((name) => ({ name, text: readFileSync(join(root, name), "utf8") }));

/** Declarations of the variables that the examples assume. */
const GIVEN = `
  declare const model: import("minnow-llm").Model;
  declare const load: typeof import("minnow-llm").load;
  declare const source: string, publicKey: string, output: HTMLElement;
  declare function onProgress(progress: import("minnow-llm").Progress): void;
  declare function run(call: import("minnow-llm").ToolCall): string;`;

test("every example type-checks", () => {
  // Inside the package, so that its name resolves.
  const folder = join(root, "target", "doc-examples");
  rmSync(folder, { recursive: true, force: true });
  mkdirSync(folder, { recursive: true });
  for (const { name, text } of pages)
    for (const [index, [, code]] of [...text.matchAll(/^```[jt]s\n(.*?)^```/gms)].entries())
      writeFileSync(join(folder, `${basename(name, ".md")}-${index + 1}.ts`), `${code}export {};\n`);
  assert.ok(readdirSync(folder).length > 10);
  writeFileSync(join(folder, "given.d.ts"), GIVEN);
  const compilerOptions = {
    strict: true,
    noEmit: true,
    skipLibCheck: true,
    module: "NodeNext",
    target: "ESNext",
    types: [],
  };
  writeFileSync(join(folder, "tsconfig.json"), JSON.stringify({ compilerOptions }));
  const { status, stdout } = spawnSync(process.execPath, [
    join(root, "node_modules", "typescript", "bin", "tsc"),
    "--project",
    folder,
  ]);
  assert.equal(status, 0, `${stdout}`);
});

test("every link leads to a file, and to a heading", () => {
  const anchors = (text) =>
    [...text.matchAll(/^#+ (.*)/gm)].map(([, title]) =>
      title
        .toLowerCase()
        .replace(/[^\w -]/g, "")
        .replaceAll(" ", "-"),
    );
  for (const { name, text } of pages) {
    for (const [link, path, anchor] of text
      .replace(/```.*?```|`[^`]*`/gs, "")
      .matchAll(/\]\((?!https?:)([^)#]*)#?([^)]*)\)/g)) {
      const target = join(root, path ? join(dirname(name), path) : name);
      assert.ok(
        existsSync(target) && (!anchor || anchors(readFileSync(target, "utf8")).includes(anchor)),
        `${name}: ${link}`,
      );
    }
  }
});

test("every source file that the manual names exists", () => {
  const named = pages.flatMap(
    ({ text }) => text.match(/(?<=`)(crates|js|scripts|shaders|tests)\/[\w./-]+(?=`)/g) ?? [],
  );
  assert.ok(named.length > 30);
  assert.deepEqual(
    named.filter((path) => !existsSync(join(root, path))),
    [],
  );
});
