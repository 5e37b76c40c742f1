// examples/react, built from the tarball and used in Chromium. tarball.test.js installs what it needs.

import assert from "node:assert/strict";
import { cpSync, readFileSync, writeFileSync } from "node:fs";
import { basename, join } from "node:path";
import { test } from "node:test";
import { serve } from "../../scripts/lib/server.js";
import { root } from "../../scripts/lib/shell.js";
import { folders, modelUrl, openPage } from "../browser/support.js";
import { start } from "../command/support.js";
import { tinyFile } from "../gguf.js";
import { startServer } from "../programs.js";

const example = join(root, "examples", "react");

const NOTES = `The office plants are watered on Fridays.

The code of the bicycle shed is 4817.

Lunch is served at noon in the canteen.

The ferry to the island leaves from pier nine.`;

function edit(path, change) {
  writeFileSync(path, change(readFileSync(path, "utf8")));
}

/** Copies the example, with other models in place of the hub's, and shorter replies. */
function copyExample(folder, chatModel, embeddingModel) {
  // With a package.json of its own, Vite would not serve the packages that are installed above it.
  const filter = (path) => !["node_modules", "package.json"].includes(basename(path));
  cpSync(example, folder, { recursive: true, filter });
  const models = [chatModel, embeddingModel];
  edit(join(folder, "src", "settings.ts"), (text) =>
    text.replace(/hf:[^"]+/g, () => models.shift()).replace(/maxTokens: \d+/, "maxTokens: 16"),
  );
}

/** What a user does in the app. Each action waits until the reply has ended. */
function controls(page) {
  page.setDefaultTimeout(120_000);
  const button = (name) => page.getByRole("button", { name, exact: true });
  const messages = () => page.locator("article p").allTextContents();
  const answered = async (question) => {
    await page.locator(".question p").getByText(question, { exact: true }).waitFor();
    await page.locator("[role=log][aria-busy=false], [role=alert]").first().waitFor();
    assert.deepEqual(await page.getByRole("alert").allTextContents(), []);
    return messages();
  };
  const ask = async (question) => {
    await page.getByLabel("Question", { exact: true }).fill(question);
    await button("Send").click();
    return answered(question);
  };
  return { button, messages, answered, ask };
}

/** Runs in the page. A test could not click as soon as this, and the reply might be over. */
function stopAtFirstText() {
  const count = document.querySelectorAll(".answer").length;
  new MutationObserver((_, observer) => {
    if (document.querySelectorAll(".answer").length === count) return;
    observer.disconnect();
    [...document.querySelectorAll("button")].find((button) => button.textContent === "Stop").click();
  }).observe(document.body, { childList: true, subtree: true });
}

/** `apps` is a folder with the tarball, React and Vite installed. */
export function testReactExample({ apps }) {
  const vite = join(apps, "node_modules", "vite", "bin", "vite.js");

  test("the React example answers from a document, and edits, continues and saves chats in two tabs", async (t) => {
    const { dependencies, devDependencies } = JSON.parse(readFileSync(join(example, "package.json"), "utf8"));
    for (const [name, wanted] of Object.entries({ ...dependencies, ...devDependencies })) {
      const { version } = JSON.parse(readFileSync(join(apps, "node_modules", name, "package.json"), "utf8"));
      assert.ok(
        wanted.includes(version),
        `the example asks for ${name} ${wanted}, and is tested with ${version}`,
      );
    }
    const folder = join(apps, "react-example");
    copyExample(folder, modelUrl("Q8_0"), "/models/MiniLM-Q8_0.gguf");
    const built = await start(process.execPath, [vite, "build", folder, "--base", "/app/"]);
    assert.equal(built.status, 0, built.stderr);
    const server = await serve({ folders: { ...folders, "/app/": join(folder, "dist") } });
    t.after(server.close);

    const { page } = await openPage(t);
    await page.goto(`${server.origin}/app/`);
    const first = controls(page);
    const notes = { name: "notes.txt", mimeType: "text/plain", buffer: Buffer.from(NOTES) };
    await page.getByLabel("Documents").setInputFiles(notes);
    const asked = await first.ask("What is the code of the bicycle shed?");
    assert.match(asked[1], /4817/);
    assert.match(await page.locator("details").first().textContent(), /notes\.txt.*4817/);

    const other = await page.context().newPage();
    t.after(() => other.close());
    await other.goto(page.url());
    const second = controls(other);
    assert.deepEqual(await second.answered(asked[0]), asked);

    // The second tab edits, with the first tab's models and its document.
    const question = "Which pier does the ferry leave from?";
    await second.button("Edit").click();
    await other.getByLabel("Edited question").fill(question);
    await second.button("Save").click();
    const edited = await second.answered(question);
    assert.match(edited[1], /nine|9/);
    assert.deepEqual([edited.length, await first.answered(question), other.workers()], [2, edited, []]);

    await page.evaluate(stopAtFirstText);
    const partial = (await first.ask("Write a long story about the ferry.")).at(-1);
    await first.button("Continue").click();
    await page.waitForFunction(
      (partial) => document.querySelectorAll(".answer p")[1].textContent.length > partial.length,
      partial,
    );
    const continued = await first.answered(question);
    assert.ok(continued.length === 4 && continued[3].startsWith(partial), `${continued}`);

    page.once("dialog", (dialog) => dialog.accept("Ferry"));
    await first.button("Rename").click();
    await second.button("Ferry").waitFor();
    await second.button("New chat").click();
    await other.reload();
    await second.button("Ferry").click();
    assert.deepEqual(await second.answered(question), continued);
    assert.equal(await other.locator("nav li").count(), 1);
  });

  test("hot reload keeps the React example's model and its chat", async (t) => {
    const folder = join(apps, "react-example-dev");
    copyExample(folder, "/model.gguf", "/model.gguf");
    cpSync(tinyFile(), join(folder, "public", "model.gguf"));
    // A chat that is not saved has nothing to come back from.
    const app = join(folder, "src", "app.tsx");
    edit(app, (text) => text.replace("persist: name,", ""));
    const server = await startServer(
      process.execPath,
      (port) => [vite, folder, "--host", "127.0.0.1", "--port", port],
      "/",
    );
    t.after(server.close);
    const { page } = await openPage(t);
    await page.goto(server.origin);
    const { ask } = controls(page);
    const before = await ask("one");
    const workers = page.workers();
    edit(app, (text) => text.replace("<h1>", "<h1>Reloaded "));
    await page.getByText("Reloaded").waitFor();
    assert.deepEqual((await ask("two")).slice(0, 3), [...before, "two"]);
    assert.ok(workers.length > 0 && page.workers().every((worker) => workers.includes(worker)));
  });
}
