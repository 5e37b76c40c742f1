// A matmul kernel whose loops the compiler left rolled keeps its accumulators in memory, and takes twice as long.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { isEngine, MODULE_NAMES, moduleFolder } from "../../scripts/lib/wasm.js";
import { readFunctionNames, readFunctions } from "../../scripts/lib/wasm-file.js";

/** Room for the arguments of `black_box`. The smallest tile's accumulators take 64 bytes. */
const MAX_FRAME_BYTES = 48;

/** A function reserves its frame with `global.get 0`, `i32.const SIZE` and `i32.sub`. */
function stackFrameBytes(body) {
  const start = body.indexOf(Buffer.of(0x23, 0x00, 0x41));
  if (start < 0) return 0;
  const rest = body.subarray(start + 3);
  const size = rest.subarray(0, rest.findIndex((byte) => byte < 128) + 1);
  return size.reduce((sum, byte, index) => sum + (byte & 127) * 128 ** index, 0);
}

for (const build of MODULE_NAMES.filter(isEngine)) {
  test(`in ${build}.wasm, the matmul tiles keep their accumulators off the stack`, () => {
    const module = readFileSync(join(moduleFolder(build), "named.wasm"));
    const { first, bodies } = readFunctions(module);
    const framesOf = (pattern) =>
      [...readFunctionNames(module)]
        .filter(([, name]) => name.includes("::enter::") && pattern.test(name))
        .map(([index, name]) => ({ name, bytes: stackFrameBytes(bodies[index - first]) }));
    const isLarge = ({ bytes }) => bytes > MAX_FRAME_BYTES;
    assert.ok(framesOf(/::Wkv7Step\b/).some(isLarge), "a kernel that has arrays on its stack must show them");
    for (const kernel of [/float_matmul::Direct\b/, /float_matmul::Tiles\b/, /quant_matmul::Tiles\b/]) {
      assert.ok(framesOf(kernel).length > 0, `no function matches ${kernel}`);
      assert.deepEqual(framesOf(kernel).filter(isLarge), []);
    }
  });
}
