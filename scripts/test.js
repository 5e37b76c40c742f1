// `npm test [-- FILTER]`: sets up what the tests need, and runs them.
//
// A filter picks the JavaScript files that have it in their path, and the Rust tests that have it in their name.
// The filter `rust` picks every Rust test.

import { findChromium } from "./lib/browser.js";
import { prepare } from "./lib/build.js";
import { jsTestFiles, testInNode } from "./lib/js-tests.js";
import { hasRustTest } from "./lib/rust-tests.js";
import { fail, together } from "./lib/shell.js";
import { useSoftwareGpu } from "./lib/software-gpu.js";

const setup = new URL("lib/test-setup.js", import.meta.url);

const [filter = "", ...extra] = process.argv.slice(2);
if (extra.length > 0) fail("npm test takes one filter");
const files = jsTestFiles().filter((file) => file.includes(filter));
const rustFilter = filter === "rust" ? "" : filter;

prepare();
useSoftwareGpu();
if (files.length === 0 && !hasRustTest(rustFilter)) fail(`no test has "${filter}" in its path or name`);
await together([setup, "testNatively", rustFilter, files], [setup, "preparePackage", files]);
if (files.length > 0) await findChromium();
testInNode(files);
