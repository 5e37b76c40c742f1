import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { modelUrl, openPage } from "./support.js";

const path = `/?model=${modelUrl("Q8_0")}`;

test("the chat page answers, shows its speed, stops, and shows text as text", async (t) => {
  const { page } = await openPage(t, { path });
  page.setDefaultTimeout(120_000);
  await page.getByText("Ready").waitFor();
  const send = async (text) => {
    await page.getByLabel("Message").fill(text);
    await page.getByRole("button", { name: "Send" }).click();
  };
  await send("What is the capital of France? <b>Be brief.</b>");
  await page.locator(".assistant", { hasText: /\w+ \w+/ }).waitFor();
  assert.equal(await page.locator("#messages b").count(), 0);
  await page.getByRole("button", { name: "New chat" }).click();

  await send("Write a very long story about a fish, in twenty chapters.");
  await page.getByText(/First token .* tokens\/s/).waitFor();
  await page.getByRole("button", { name: "Stop" }).click();
  await page.getByRole("button", { name: "Send" }).waitFor();
  assert.notEqual(await page.locator(".assistant").textContent(), "");
  assert.equal(await page.locator(".error").count(), 0);

  await page.getByLabel("Model: a URL").fill("/missing.gguf");
  await page.getByRole("button", { name: "Load" }).click();
  await page.locator("#status.error", { hasText: "404" }).waitFor();
});

test("the benchmark view plots and exports its figures", async (t) => {
  const { page } = await openPage(t, { path: `${path}#benchmark` });
  page.setDefaultTimeout(300_000);
  for (const length of ["2,048", "8,192"]) await page.getByLabel(length).uncheck();
  await page.getByRole("button", { name: "Run" }).click();
  const download = page.waitForEvent("download");
  await page.getByRole("button", { name: "Export JSON" }).click();
  const report = JSON.parse(readFileSync(await (await download).path(), "utf8"));
  assert.deepEqual(
    report.results.map((result) => result.promptTokens),
    [512],
  );
  assert.ok(
    report.warmStartMs > 0 && report.peakMemoryBytes > 140e6 && report.results[0].betweenTokensMs.p95 > 0,
  );
  assert.equal(await page.locator("meter").count(), 2);
});
