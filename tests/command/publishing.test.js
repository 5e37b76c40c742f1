// split, keygen and sign, against llama.cpp and Node's OpenSSL.

import assert from "node:assert/strict";
import { createHash, createPublicKey, generateKeyPairSync, verify } from "node:crypto";
import { copyFileSync, readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { modelPath, needsLlama, scratchFolder, testFiles } from "../support.js";
import { convertTiny, tiny } from "../tiny.js";
import { assertFails, minnowJson, start } from "./support.js";

const sha256 = (bytes) => createHash("sha256").update(bytes).digest("hex");
const publicHex = (key) => Buffer.from(key.export({ format: "jwk" }).x, "base64url").toString("hex");

test("llama.cpp merges split's shards into the same model, and so does split", needsLlama, async () => {
  const folder = scratchFolder();
  const model = modelPath("Q4_0");
  const { shards } = await minnowJson("split", model, "--max-bytes", "20M", "-o", join(folder, "part"));
  // The embeddings are one tensor of 30 MB.
  assert.deepEqual([shards.length, shards.filter(({ bytes }) => bytes > 20e6).length], [4, 1]);
  const merged = join(folder, "merged.gguf");
  const { status, stderr } = await start(join(testFiles.llama, "bin", "llama-gguf-split"), [
    "--merge",
    shards[0].path,
    merged,
  ]);
  assert.equal(status, 0, stderr);
  for (const [source, name] of [
    [merged, "merged"],
    [shards[2].path, "part"],
  ]) {
    await minnowJson("split", source, "--max-bytes", "1G");
    assert.equal(
      sha256(readFileSync(join(folder, `${name}-00001-of-00001.gguf`))),
      sha256(readFileSync(model)),
    );
  }
});

test("a split that cannot be done leaves nothing", async () => {
  const folder = scratchFolder();
  const model = modelPath("Q4_0");
  await assertFails(["split", model, "--max-bytes", "1", "-o", join(folder, "a")], /limit is 200/);
  await assertFails(["split", model, "--max-bytes", "lots"], /number of bytes/);
  await assertFails(["split", model, "-o", join(folder, "no", "a")], /cannot write/);
  assert.deepEqual(readdirSync(folder), []);
});

async function makeSite() {
  const folder = scratchFolder();
  const at = (name) => join(folder, name);
  copyFileSync(convertTiny(tiny.models.qwen2), at("a.gguf"));
  copyFileSync(convertTiny(tiny.models.qwen3), at("b.gguf"));
  const { publicKey } = await minnowJson("keygen", "-o", at("key.pem"));
  const signing = (plan, ...flags) => {
    writeFileSync(
      at("releases.json"),
      JSON.stringify({ name: "n", releases: [{ version: "1", model: "a.gguf" }], ...plan }),
    );
    return ["sign", at("releases.json"), "--key", at("key.pem"), ...flags];
  };
  return { at, publicKey, signing };
}

test("OpenSSL reads keygen's key and checks sign's signatures, and sign takes OpenSSL's key", async () => {
  const { at, publicKey, signing } = await makeSite();
  const ours = createPublicKey(readFileSync(at("key.pem")));
  const theirs = generateKeyPairSync("ed25519");
  assert.equal(publicHex(ours), publicKey);
  if (process.platform !== "win32") assert.equal(statSync(at("key.pem")).mode & 0o077, 0);
  await assertFails(["keygen", "-o", at("key.pem")], /cannot create.*exists/);
  writeFileSync(at("theirs.pem"), theirs.privateKey.export({ type: "pkcs8", format: "pem" }));

  await minnowJson(...signing({ baseUrl: "https://cdn.example/m", validDays: 2 }, "--key", at("theirs.pem")));
  const { payload, signatures } = JSON.parse(readFileSync(at("manifest.json"), "utf8"));
  for (const [index, key] of [ours, theirs.publicKey].entries()) {
    const signature = Buffer.from(signatures[index].signature, "hex");
    assert.equal(signatures[index].key, publicHex(key));
    assert.ok(verify(null, Buffer.from(`minnow-manifest-v1\n${payload}`), key, signature));
  }
  const { releases, sequence, expiresAt } = JSON.parse(payload);
  const bytes = readFileSync(at("a.gguf"));
  assert.deepEqual(releases[0].shards, [
    { url: "https://cdn.example/m/a.gguf", sha256: sha256(bytes), bytes: bytes.length },
  ]);
  assert.equal(Math.floor(expiresAt / 1000) - sequence, 2 * 24 * 3600);
});

test("sign refuses a manifest that would leave a device without a model, and keeps the manifest that was there", async () => {
  const { at, signing } = await makeSite();
  await minnowJson(...signing({}, "--sequence", 9e9));
  const before = readFileSync(at("manifest.json"), "utf8");
  writeFileSync(at("bad.jinja"), "{% if");
  const one = (more) => ({ releases: [{ version: "2", model: "a.gguf", ...more }] });
  for (const [plan, cause, flags = []] of [
    [one({ version: "1", model: "b.gguf" }), /"1" was signed with other files/],
    [one({ rollout: 50 }), /must end with one whose rollout is 100/],
    [one({ rollOut: 50 }), /releases\[0\].*did you mean rollout/],
    [one({ version: 2 }), /version must be a string/],
    [one({ model: "gone.gguf" }), /gone\.gguf/],
    [one({ model: "bad.jinja" }), /not-gguf/],
    [one({ model: at("a.gguf") }), /relative path/],
    [one({ chatTemplate: "bad.jinja" }), /\[template\]/],
    [one({ adapters: { x: "b.gguf" } }), /not an adapter/],
    [{ releases: [] }, /every device has one/],
    [{ releases: [...one().releases, ...one().releases] }, /listed twice/],
    [{ revoked: ["1"] }, /both listed and revoked/],
    [{}, /sequence must be from 9000000001/, ["--sequence", 9e9]],
    [{}, /not a plain Ed25519 private key/, ["--key", at("bad.jinja")]],
    [{}, /key\.pem exists, and is not a manifest/, ["-o", at("key.pem")]],
  ])
    await assertFails(signing(plan, ...flags), cause);
  assert.equal(readFileSync(at("manifest.json"), "utf8"), before);
  assert.equal((await minnowJson(...signing({}))).manifest.sequence, 9e9 + 1);
});
