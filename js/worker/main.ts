// The entry point of both kinds of worker: the RPC server that runs a model, and the helper threads of its
// thread pool.

import { MinnowError, messageOf } from "../rpc/errors.js";
import type { FromWorker, RpcRequest, ToWorker } from "../rpc/protocol.js";
import { callAudio } from "./audio.js";
import { quotaError } from "./delivery/partial-shard.js";
import { fetchText } from "./delivery/transfer.js";
import { Driver } from "./driver.js";
import { toMinnowError } from "./errors.js";
import { ensureWithinLimit } from "./input-limit.js";
import { type Host, inspectModel, loadModel, prefetchModel } from "./loading.js";
import { isOutOfMemory, joinModule } from "./module.js";
import { workerScope } from "./platform.js";
import { writeRecord } from "./records.js";
import { withKvCacheFile, writeHistory } from "./sessions.js";

const scope = workerScope();

function post(message: FromWorker): void {
  scope.postMessage(message);
}

function crash(error: unknown): void {
  post({ type: "crashed", message: messageOf(error), isOutOfMemory: isOutOfMemory(error) });
}

let driver: Driver | undefined;
let onHelpersStarted: ((count: number) => void) | undefined;

/** Handles one call. Returns its result, or `undefined` if the driver will post it. */
async function handleCall(call: RpcRequest): Promise<unknown> {
  const host: Host = {
    report: (progress) => post({ type: "progress", id: call.id, progress }),
    startHelpers: (count, shared) =>
      new Promise((resolve) => {
        onHelpersStarted = resolve;
        post({ type: "start-helpers", count, shared });
      }),
    hasSmallMemory: () => post({ type: "small-memory" }),
  };
  if (call.type === "inspect") return inspectModel(call.argument);
  if (call.type === "prefetch") return prefetchModel(call.argument, host);
  if (call.type === "fetchText") return fetchText(call.argument.url, call.argument.headers);
  if (call.type === "audio") return callAudio(call.argument);
  if (call.type === "writeRecord") {
    const { folder, names, text } = call.argument;
    await writeRecord(folder, names, text).catch((cause: unknown) => Promise.reject(quotaError(cause)));
    return null;
  }
  if (call.type === "writeHistory") return writeHistory(call.argument).then(() => null);
  if (call.type === "load") {
    const loaded = await loadModel(call.argument, host);
    driver = new Driver(loaded, post, crash);
    return loaded.info();
  }
  if (!driver) throw new MinnowError("disposed", "no model is loaded");
  const running = driver;
  const { engine, memory } = running;
  switch (call.type) {
    case "generate":
      return driver.start(call.id, call.argument);
    case "pool":
      return driver.pool(call.id, call.argument);
    case "search":
      return driver.search(call.id, call.argument);
    case "transcribe":
      return driver.transcribe(call.id, call.argument);
    case "speechOptions":
      engine.melBins();
      return engine.speechOptions(call.argument.endpoint, call.argument.fields);
    case "speechResponse": {
      const { endpoint, fields, transcript } = call.argument;
      engine.melBins();
      return JSON.parse(engine.speechResponse(endpoint, fields, transcript));
    }
    case "route":
      return JSON.parse(engine.route(call.argument.method, call.argument.path, call.argument.bodyBytes));
    case "errorResponse":
      return JSON.parse(engine.errorResponse(call.argument.code, call.argument.message));
    case "attach":
      return driver.info();
    case "tokenize":
      return Array.from(engine.tokenize(call.argument.text, call.argument.options));
    case "detokenize":
      return engine.detokenize(call.argument);
    case "countTokens":
    case "renderPrompt":
      ensureWithinLimit(engine, call.argument.input);
      return driver.withPictures(call.id, call.argument, (stage) => {
        stage();
        return engine[call.type](call.argument.input, call.argument.options);
      });
    case "isProjectorPending":
      return driver.isProjectorPending();
    case "score":
      return driver.score(call.id, call.argument);
    case "restoreCache":
      await withKvCacheFile(call.argument, (file) =>
        running.transferKvCache(call.id, () => engine.startRestoring(call.id, file)),
      );
      return null;
    case "saveCache": {
      const { id, input, options } = call.argument;
      const save = (stage: () => void) =>
        withKvCacheFile(id, (file) =>
          running.transferKvCache(call.id, () => {
            stage();
            engine.startSaving(call.id, input, options, file);
          }),
        );
      // If the chat template rejects the history, the next turn reports it.
      await driver
        .withPictures(call.id, call.argument, save)
        .catch((error: unknown) => toMinnowError(error) ?? Promise.reject(error));
      return null;
    }
    case "stats":
      return { memoryBytes: memory.buffer.byteLength, ...JSON.parse(engine.stats()) };
    case "dispose":
      driver.dispose();
      driver = undefined;
      return null;
  }
}

async function receive(message: ToWorker): Promise<void> {
  switch (message.type) {
    case "help": {
      const bindings = await joinModule(message.shared);
      post({ type: "helping" });
      return bindings.help();
    }
    case "helpers-started":
      return onHelpersStarted?.(message.count);
    case "cancel":
      return driver?.cancel(message.id);
    default:
      try {
        const value = await handleCall(message);
        if (value !== undefined) post({ type: "result", id: message.id, value });
      } catch (thrown) {
        const error = toMinnowError(thrown);
        if (!error) throw thrown;
        post({ type: "error", id: message.id, code: error.code, message: error.message });
      }
  }
}

scope.addEventListener("message", ({ data }: MessageEvent<ToWorker>) => receive(data).catch(crash));
scope.addEventListener("messageerror", () => crash("a message to the worker was lost"));
