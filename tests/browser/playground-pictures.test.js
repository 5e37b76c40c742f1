// Pictures in the playground's chat, in Chromium, with SmolVLM.

import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import { testFiles } from "../support.js";
import { hubRoutes, useLocalHub, VISION_NAME } from "./hub.js";
import { assertAccessible, openPlayground } from "./playground.js";

/** Pastes or drops a square of one colour. */
function give(page, how, colour) {
  return page.evaluate(
    async ([how, colour]) => {
      const canvas = new OffscreenCanvas(64, 64);
      Object.assign(canvas.getContext("2d"), { fillStyle: colour }).fillRect(0, 0, 64, 64);
      const data = new DataTransfer();
      data.items.add(new File([await canvas.convertToBlob()], "square.png", { type: "image/png" }));
      const event =
        how === "paste"
          ? new ClipboardEvent(how, { clipboardData: data, bubbles: true, cancelable: true })
          : new DragEvent(how, { dataTransfer: data, bubbles: true, cancelable: true });
      document.getElementById("prompt").dispatchEvent(event);
    },
    [how, colour],
  );
}

test("a pasted or dropped picture is asked about, kept through an edit, and saved", async (t) => {
  const { page, press, go, set, ask, idle, see, shown } = await openPlayground(t, { model: "/letters.gguf" });
  await give(page, "paste", "red");
  await see("#notices", "Pictures need a model that reads them");
  assert.equal(await page.getByRole("button", { name: "Add a picture" }).count(), 0);

  await set({ "Token limit": "8", Temperature: "0" }, "Models");
  const files = ["mmproj-", ""].map((start) =>
    join(testFiles.models, `${start}SmolVLM-256M-Instruct-Q8_0.gguf`),
  );
  await page.locator("#file").setInputFiles(files);
  await press("Load and chat");
  await see("#status", /^SmolVLM-256M-Instruct-Q8_0 · Ready/);
  await go("Chat");
  await give(page, "paste", "red");
  await give(page, "drop", "blue");
  await page.getByRole("button", { name: "Remove picture 2" }).waitFor();
  await assertAccessible(page);
  await press("Remove picture 1");
  await ask("What color is this?");
  assert.match((await shown())[1], /blue/i);
  assert.equal(await page.locator("#attachments img").count(), 0);

  await press("Edit");
  await page.getByLabel("Your question").fill("Name the color of the image.");
  await press("Save and ask").then(idle);
  assert.match((await shown()).join("|"), /^Name the color of the image\.\|.*blue/i);

  await page.reload();
  await page.waitForFunction(() => document.querySelector("#messages img")?.naturalWidth === 64);
});

test("the first picture shows the progress of the projector's download", async (t) => {
  let isShown;
  const routes = hubRoutes(() => isShown);
  const { page, set, send, idle, see } = await openPlayground(t, {
    model: VISION_NAME,
    inWorker: `(${useLocalHub})()`,
    intercept: ({ url }, response) => !!routes[url]?.(response),
  });
  await set({ "Token limit": "2" });
  await give(page, "paste", "red");
  await page.getByRole("button", { name: "Remove picture 1" }).waitFor();
  isShown = see("#speed", /^Loading the image encoder: .* of .*B$/);
  await send("What is this?");
  await isShown;
  await idle();
  assert.match(await page.locator("#speed").textContent(), /^First token/);
});
