// Orders a wasm module's functions so that similar ones lie within gzip's window of each other. That makes the download
// about 3% smaller, and changes no function.
//
// wasm-opt does the reordering: it can sort functions by name, so each is named after its place.

import { FUNCTION_NAMES, readFunctions } from "./wasm-file.js";

/** Functions are compared by their runs of this many bytes. */
const RUN_BYTES = 6;
/** A run that more functions have is in the window wherever a function goes. */
const COMMON = 300;
/** Less than gzip's 32 KiB, since the function that is being placed takes some of that. */
const WINDOW_BYTES = 20_000;
/** Added to a function's size, so that the tiniest do not always come first. */
const SIZE_BIAS = 30;

/**
 * Greedily takes the function that has the largest share of its runs in the window. Gives the indices in their new order.
 * @param {Buffer[]} bodies
 */
function bySimilarity(bodies) {
  /** @typedef {{ owners: Candidate[], inWindow: number }} Run */
  /** @typedef {{ index: number, bytes: number, runs: Set<Run>, score: number }} Candidate */
  /** @type {Map<number, Run>} */
  const allRuns = new Map();
  const left = bodies.map((body, index) => {
    /** @type {Candidate} */
    const candidate = { index, bytes: body.length, runs: new Set(), score: 0 };
    for (let at = 0; at + RUN_BYTES <= body.length; at++) {
      const key = body.readUIntLE(at, RUN_BYTES);
      const run = allRuns.get(key) ?? { owners: [], inWindow: 0 };
      allRuns.set(key, run);
      if (!candidate.runs.has(run)) run.owners.push(candidate);
      candidate.runs.add(run);
    }
    return candidate;
  });
  /** @type {(candidate: Candidate, change: 1 | -1) => void} */
  const count = ({ runs }, change) => {
    for (const run of runs) {
      const wasThere = run.inWindow > 0;
      run.inWindow += change;
      if (wasThere === run.inWindow > 0 || run.owners.length >= COMMON) continue;
      for (const owner of run.owners) owner.score += change / Math.sqrt(run.owners.length);
    }
  };
  const share = (/** @type {Candidate} */ { score, runs }) => score / (runs.size + SIZE_BIAS);
  const order = [];
  /** @type {Candidate[]} */
  const window = [];
  for (let bytes = 0; left.length > 0; ) {
    const best = left.reduce((best, other) => (share(other) > share(best) ? other : best));
    left.splice(left.indexOf(best), 1);
    order.push(best.index);
    window.push(best);
    count(best, 1);
    for (bytes += best.bytes; bytes > WINDOW_BYTES && window.length > 1; ) {
      const oldest = /** @type {Candidate} */ (window.shift());
      bytes -= oldest.bytes;
      count(oldest, -1);
    }
  }
  return order;
}

/** @type {(value: number) => number[]} */
const leb128 = (value) => (value < 128 ? [value] : [128 | (value & 127), ...leb128(value >>> 7)]);
/** @type {(bytes: number[]) => number[]} */
const sized = (bytes) => [...leb128(bytes.length), ...bytes];
const text = (/** @type {string} */ name) => sized([...Buffer.from(name)]);

/**
 * Adds a name section to a module that has none.
 * @param {Buffer} module
 */
export function withFunctionsNamedInOrder(module) {
  const { first, bodies } = readFunctions(module);
  const places = bySimilarity(bodies).map((index, place) => ({ index, place }));
  const names = places
    .sort((a, b) => a.index - b.index)
    .flatMap(({ index, place }) => [...leb128(first + index), ...text(`f${`${place}`.padStart(6, "0")}`)]);
  const section = [...text("name"), FUNCTION_NAMES, ...sized([...leb128(places.length), ...names])];
  return Buffer.concat([module, Buffer.from([0, ...sized(section)])]);
}
