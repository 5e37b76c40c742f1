// Speech in Chromium with whisper-tiny: files, a long recording, a microphone, the README and the playground.

import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { buildSync } from "esbuild";
import { rendererBytes } from "../../scripts/bench/chromium.js";
import { root } from "../../scripts/lib/shell.js";
import { assertHeard, needsSpeech, QUESTION, REQUEST, samplesOf, wavOf } from "../clips.js";
import { isLarge, recorded, scratchFolder, whisperPath } from "../support.js";
import { assertAccessible, openPlayground } from "./playground.js";
import { modelUrl, openPage } from "./support.js";

const WHISPER = "/models/whisper-tiny-Q8_0.gguf";

function saved(bytes) {
  const path = join(scratchFolder(), "speech.wav");
  writeFileSync(path, bytes);
  return path;
}

/** Chromium plays it from the start for each `getUserMedia`, and then gives silence. */
const microphone = needsSpeech.skip ? undefined : saved(wavOf(samplesOf([0.5, REQUEST], 48_000), 48_000));

/** Opens a page with the globals `model`, and `windows`, which counts those that went to it with sound. */
async function openWhisper(t, { files = {}, loadOptions, ...options } = {}) {
  const opened = await openPage(t, {
    microphone,
    intercept: ({ url }, response) => url in files && !!response.end(files[url]),
    ...options,
  });
  await opened.page.evaluate(
    async ([url, loadOptions]) => {
      globalThis.model = await load(url, { threads: 2, cache: false, ...loadOptions });
      globalThis.windows = 0;
      const post = Worker.prototype.postMessage;
      Worker.prototype.postMessage = function (message) {
        if (message.type === "transcribe" && message.argument.samples.some(Boolean)) windows++;
        post.call(this, message);
      };
    },
    [WHISPER, loadOptions],
  );
  return opened;
}

test("a shared model transcribes a stereo AudioBuffer, and files of each kind", needsSpeech, async (t) => {
  const files = {
    "/question.wav": wavOf(samplesOf([QUESTION], 48_000), 48_000, 2),
    "/silence.wav": wavOf(samplesOf([2], 8000), 8000),
    "/empty.wav": wavOf([]),
    "/cut.webm": Buffer.from(recorded("audio.json").long_files["long.webm"], "base64").subarray(0, 1500),
    "/text.wav": "This is no audio file.",
  };
  const { page, requests } = await openWhisper(t, { files, loadOptions: { shared: true } });
  const { text, language, segments, streamed } = await page.evaluate(async () => {
    const file = await (await fetch("/question.wav")).arrayBuffer();
    const buffer = await new OfflineAudioContext(2, 1, 48_000).decodeAudioData(file);
    const streamed = [];
    return {
      ...(await model.transcribe(buffer, { onSegment: (segment) => streamed.push(segment) })),
      streamed,
    };
  });
  assertHeard(text, QUESTION);
  assert.deepEqual([language, streamed], ["en", segments]);
  assert.deepEqual(Object.keys(segments[0]), ["start", "end", "text"]);

  assert.ok(!requests.some((request) => request.includes("audio-decoder")));

  const outcomeOf = (url) =>
    page.evaluate(async (url) => {
      const work = model.transcribe(await (await fetch(url)).blob());
      return work.then(
        ({ duration }) => duration,
        () => failure(work),
      );
    }, url);
  assert.equal(await outcomeOf("/silence.wav"), 2);
  assert.match(await outcomeOf("/cut.webm"), /^invalid-argument: the audio file is cut short \([^;]*$/);
  assert.equal(await outcomeOf("/empty.wav"), 0);
  assert.match(await outcomeOf("/text.wav"), /^invalid-argument: cannot decode the audio/);
});

test("a 10-minute recording is transcribed with flat memory", needsSpeech, async (t) => {
  // Silence is decoded, resampled and sent as speech is, but it does not run the model.
  const prose = readFileSync(join(root, "LICENSE-APACHE"), "utf8").replace(/\s+/g, " ");
  const parts = isLarge ? [QUESTION, 6, prose] : [QUESTION, 594, REQUEST];
  const path = saved(wavOf(samplesOf(parts, 44_100).subarray(0, 600 * 44_100), 44_100, 2));
  const { page } = await openWhisper(t);
  const memory = [];
  await page.exposeFunction("note", async (loaded, engine) =>
    memory.push({ loaded, engine, process: await rendererBytes(page, "VmRSS") }),
  );
  await page.setContent("<input type=file>");
  await page.locator("input").setInputFiles(path);
  const { text, duration, segments, firstSegmentAt } = await page.evaluate(async () => {
    // It would hold the whole file.
    OfflineAudioContext.prototype.decodeAudioData = () => reportError(new Error("the browser decodes it"));
    const notes = [];
    let firstSegmentAt;
    const transcript = await model.transcribe(document.querySelector("input").files[0], {
      language: "en",
      onProgress: ({ loaded }) =>
        notes.push(model.stats().then(({ memoryBytes }) => note(loaded, memoryBytes))),
      onSegment: () => {
        firstSegmentAt ??= notes.length;
      },
    });
    await Promise.all(notes);
    return { ...transcript, firstSegmentAt };
  });
  assert.ok(duration > 599 && firstSegmentAt === 1);
  assertHeard(segments[0].text, QUESTION);
  assert.ok(segments.at(-1).end > 595 && segments.at(-1).end <= duration);
  if (!isLarge) assertHeard(text, `${QUESTION} ${REQUEST}`);

  const [, first, ...later] = memory;
  const growth = (kind) => (Math.max(...later.map((noted) => noted[kind])) - first[kind]) / 1e6;
  t.diagnostic(
    `${segments.length} segments; after the first window, the engine's ${Math.round(first.engine / 1e6)} MB grew by ${growth("engine").toFixed(1)}, and the process's ${Math.round(first.process / 1e6)} MB by ${growth("process").toFixed(0)}`,
  );
  // The engine's heap settles within a few windows.
  const settled = later.filter(({ loaded }) => loaded > 120 && loaded < 590).map(({ engine }) => engine);
  assert.ok(settled.length >= 15 && new Set(settled).size === 1, `${settled}`);
  // The recording is 38 MB at 16 kHz. The process is only reported, since its garbage comes and goes.
  assert.ok(growth("engine") < 38);
});

const STRICT_POLICY =
  "default-src 'none'; script-src 'self' 'wasm-unsafe-eval'; connect-src 'self'; require-trusted-types-for 'script'; trusted-types minnow";

test(
  "a microphone gives live text through Web Audio under a strict policy, and its Opus recording the same",
  needsSpeech,
  async (t) => {
    const { page } = await openWhisper(t, {
      path: "/strict",
      intercept(request, response) {
        response.setHeader("Content-Security-Policy", STRICT_POLICY);
        return (
          request.url === "/strict" &&
          !!response.setHeader("Content-Type", "text/html").end("<title>Test</title>")
        );
      },
      // As in Firefox and Safari. The other tests use the path that Chromium takes.
      setUp: () => delete globalThis.MediaStreamTrackProcessor,
    });
    const modelWorkers = page.workers();
    const { pieces, trackState, contextState, fromRecording } = await page.evaluate(async () => {
      let context;
      globalThis.AudioContext = class extends AudioContext {
        constructor() {
          super();
          context = this;
        }
      };
      const stream = await navigator.mediaDevices.getUserMedia({ audio: true });
      const recorder = new MediaRecorder(stream, { mimeType: "audio/webm;codecs=opus" });
      recorder.start();
      const pieces = [];
      for await (const piece of model.listen(stream, { language: "en" })) {
        pieces.push(piece);
        if (piece.isFinal && piece.text) break;
      }
      recorder.stop();
      const { data } = await new Promise((resolve) => recorder.addEventListener("dataavailable", resolve));
      // It would hold the whole recording.
      OfflineAudioContext.prototype.decodeAudioData = () => reportError(new Error("the browser decodes it"));
      const { text } = await model.transcribe(data, { language: "en" });
      return {
        pieces,
        trackState: stream.getTracks()[0].readyState,
        contextState: context.state,
        fromRecording: text,
      };
    });
    for (const text of [pieces.at(-1).text, fromRecording]) assertHeard(text, REQUEST);
    assert.ok(
      pieces.some(({ isFinal, text }) => !isFinal && text !== ""),
      JSON.stringify(pieces),
    );
    assert.deepEqual([trackState, contextState], ["live", "closed"]);
    const audioWorkers = page.workers().filter((worker) => !modelWorkers.includes(worker));
    await Promise.all(audioWorkers.map((worker) => worker.waitForEvent("close", { timeout: 30_000 })));
  },
);

/** Runs in the page. Listens to a track that delivers all of a file at once, as if the model were slow, and ends. */
async function listenToBurst(url) {
  const samples = new Float32Array(await (await fetch(url)).arrayBuffer());
  let blocksRead = 0;
  const copyTo = AudioData.prototype.copyTo;
  AudioData.prototype.copyTo = function (...args) {
    blocksRead++;
    copyTo.apply(this, args);
  };
  const capturing = Promise.withResolvers();
  globalThis.MediaStreamTrackProcessor = class extends MediaStreamTrackProcessor {
    constructor(init) {
      super(init);
      capturing.resolve();
    }
  };
  const track = new MediaStreamTrackGenerator({ kind: "audio" });
  const stream = model.listen(new MediaStream([track]), { language: "en", partials: false });
  const writer = track.writable.getWriter();
  // Just after a load, the code for speech may still be on its way, and a track keeps nothing for a later reader.
  await capturing.promise;
  for (let at = 0; at < samples.length; at += 4800) {
    const data = samples.subarray(at, at + 4800);
    const shape = { sampleRate: 48_000, numberOfChannels: 1, numberOfFrames: data.length };
    await writer.write(new AudioData({ ...shape, format: "f32", timestamp: at / 0.048, data }));
  }
  // A track drops the blocks that have not been read when it ends.
  const close = () => (blocksRead < samples.length / 4800 ? setTimeout(close, 10) : writer.close());
  close();
  const texts = [];
  const read = async () => {
    for await (const { text } of stream) texts.push(text);
  };
  return { outcome: await failure(read()), texts, windows };
}

const burstOf = (parts) => ({ "/burst": Buffer.from(samplesOf(parts, 48_000).buffer) });

test("a listener that is behind puts its utterances in one window, and ends with its track", {
  ...needsSpeech,
  timeout: 120_000,
}, async (t) => {
  const { page } = await openWhisper(t, {
    files: burstOf([1, QUESTION, 2, REQUEST, 2, QUESTION, 2, REQUEST]),
  });
  const { outcome, texts, windows } = await page.evaluate(listenToBurst, "/burst");
  assert.deepEqual([outcome, texts.length], ["it worked", 4]);
  for (const [index, text] of texts.entries()) assertHeard(text, index % 2 ? REQUEST : QUESTION);
  assert.ok(windows < 4, `${windows} windows`);

  const outcomes = await page.evaluate(async () => {
    const silence = new MediaStreamTrackGenerator({ kind: "audio" });
    const read = (options) => failure(model.listen(silence, options).getReader().read());
    const ended = [await read({ language: "Klingon" }), await read({ signal: AbortSignal.timeout(300) })];
    setTimeout(model.dispose, 300);
    return [...ended, await read()].map((outcome) => outcome.split(":")[0]);
  });
  assert.deepEqual(outcomes, ["invalid-argument", "TimeoutError", "disposed"]);
});

test("a listener that cannot catch up finishes what it has heard, and says so", {
  skip: !isLarge && "it needs MINNOW_TEST_LARGE=1",
}, async (t) => {
  const { page } = await openWhisper(t, { files: burstOf(Array(60).fill([REQUEST, 1]).flat()) });
  const { outcome, texts } = await page.evaluate(listenToBurst, "/burst");
  assert.match(outcome, /^busy: the model fell 120 seconds behind/);
  assert.ok(texts.length > 0);
});

test(
  "the README's voice example, in a bundle, hears a request, and streams a reply",
  needsSpeech,
  async (t) => {
    const readme = readFileSync(join(root, "README.md"), "utf8");
    const [, example] = /^```js\n((?:(?!```).)*getUserMedia.*?)^```/ms.exec(readme);
    assert.ok(example.trimEnd().split("\n").length < 15);
    const sources = [WHISPER, modelUrl("Q4_0")];
    const contents = example.replace(/hf:[^"]*/g, () => sources.shift());
    // esbuild copies no files, so every worker and wasm module has to come from the bundle.
    const [script] = buildSync({
      stdin: { contents, resolveDir: root },
      bundle: true,
      format: "esm",
      write: false,
    }).outputFiles;
    const files = {
      "/voice": ["text/html", '<pre id="output"></pre><script type="module" src="/voice.js"></script>'],
      "/voice.js": ["text/javascript", script.text],
    };
    const { page } = await openPage(t, {
      microphone,
      path: "/voice",
      intercept: ({ url }, response) =>
        url in files && !!response.setHeader("Content-Type", files[url][0]).end(files[url][1]),
    });
    // Each piece is a node. The reply is sampled, so only what was said is known.
    await page.waitForFunction(() => output.childNodes.length > 3, undefined, { timeout: 120_000 });
    const [heard, reply] = (await page.locator("#output").textContent()).trim().split("\n");
    assertHeard(heard, REQUEST);
    assert.match(reply, /\w/);
  },
);

test("the playground transcribes a dropped file, and takes dictation", needsSpeech, async (t) => {
  // The page first offers a model from the hub, which the test must not contact.
  const inWorker = `const fetchLocal = fetch;
    self.fetch = (url, init) => \`\${url}\`.startsWith(location.origin) ? fetchLocal(url, init) : new Promise(() => {})`;
  const { page, press, go, set, see } = await openPlayground(t, {
    model: "/letters.gguf",
    microphone,
    inWorker,
  });
  const drop = (name, bytes) =>
    page.evaluate(
      ([name, bytes]) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([Uint8Array.from(bytes)], name, { type: "audio/wav" }));
        dispatchEvent(new DragEvent("drop", { dataTransfer }));
      },
      [name, [...bytes]],
    );
  const typed = async (pattern) => {
    await page.waitForFunction((pattern) => pattern.test(document.getElementById("prompt").value), pattern);
    return page.getByLabel("Message", { exact: true }).inputValue();
  };
  await set({ "Spoken language": "en" });
  await drop("question.wav", wavOf(samplesOf([QUESTION])));
  await see("#verdict", "ggml-base");
  await page.locator("#file").setInputFiles(whisperPath("Q8_0"));
  await press("Load for speech");
  assertHeard(await typed(/\?$/), QUESTION);
  await see("#status", /^letters · Ready/);

  await drop("<b>.wav", Buffer.from("This is no audio file."));
  await see("#speech-error", "Cannot decode the audio");
  await press("Dictate");
  assertHeard(await typed(/\? \w/).then((text) => text.split("?")[1]), REQUEST);
  await assertAccessible(page);
  assert.equal(await page.getByRole("button", { name: "Dictate", pressed: true }).count(), 1);
  await go("Settings");
  await go("Chat");
  await page.getByRole("button", { name: "Cancel transcription" }).waitFor({ state: "hidden" });
  assert.equal(await page.getByRole("button", { name: "Dictate", pressed: false }).count(), 1);
});
