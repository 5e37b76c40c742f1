// Verifies a manifest's Ed25519 signatures and parses it. `minnow sign` writes the format.

import { invalidArgument } from "../rpc/arguments.js";
import { MinnowError, messageOf } from "../rpc/errors.js";
import type { PinnedFile } from "../rpc/protocol.js";
import { sha256Hex } from "../storage/sha256.js";

/** The domain separator, which comes before the payload in the signed message. */
const SIGNING_PREFIX = "minnow-manifest-v1\n";

export interface Release {
  version: string;
  /** The percentage of devices that it is for. */
  rollout: number;
  shards: PinnedFile[];
  chatTemplate: string | null;
  adapters: Record<string, PinnedFile>;
}

interface Payload {
  name: string;
  sequence: number;
  /** Milliseconds since 1970. */
  expiresAt: number | null;
  /** The most preferred first. */
  releases: Release[];
  revoked: string[];
}

export interface Manifest extends Payload {
  /** The trusted keys that signed it. */
  signers: string[];
  digest: string;
}

function refused(why: string): MinnowError {
  return new MinnowError("signature", `the manifest is refused: ${why}`);
}

function isHex(value: unknown, bytes: number): value is string {
  return typeof value === "string" && value.length === 2 * bytes && /^[0-9a-f]*$/.test(value);
}

function fromHex(hex: string): Uint8Array<ArrayBuffer> {
  return Uint8Array.from(hex.match(/../g) ?? [], (pair) => Number.parseInt(pair, 16));
}

export function toKeys(publicKey: unknown): string[] {
  const keys = [publicKey].flat().map((key) => (typeof key === "string" ? key.toLowerCase() : ""));
  if (keys.length === 0 || !keys.every((key) => isHex(key, 32)))
    throw invalidArgument(
      "publicKey must be the 64 hex digits that `minnow keygen` printed, or a list of such keys",
    );
  return keys;
}

async function isSigned(payload: string, key: string, signature: string): Promise<boolean> {
  try {
    const imported = await crypto.subtle.importKey("raw", fromHex(key), "Ed25519", false, ["verify"]);
    const message = new TextEncoder().encode(SIGNING_PREFIX + payload);
    return await crypto.subtle.verify("Ed25519", imported, fromHex(signature), message);
  } catch (cause) {
    throw new MinnowError("backend-unavailable", `this browser cannot check Ed25519 (${messageOf(cause)})`);
  }
}

function parse(text: string): Record<string, unknown> {
  try {
    return { ...JSON.parse(text) };
  } catch {
    return {};
  }
}

/** Checks the shape, since another tool may have written it, and makes the URLs absolute. */
function readPayload(text: string, base: string): Payload {
  function ensure(isValid: boolean): void {
    if (!isValid) throw new TypeError("a field is missing, or of the wrong type");
  }
  const toFile = ({ url, sha256, bytes }: PinnedFile): PinnedFile => {
    ensure(typeof url === "string" && isHex(sha256, 32) && Number.isSafeInteger(bytes) && bytes > 0);
    return { url: new URL(url, base).href, sha256, bytes };
  };
  const toRelease = ({ version, rollout, shards, chatTemplate = null, adapters = {} }: Release): Release => {
    ensure(typeof version === "string" && typeof rollout === "number" && shards.length > 0);
    ensure(chatTemplate === null || typeof chatTemplate === "string");
    const named = Object.entries(adapters).map(([name, file]) => [name, toFile(file)]);
    return {
      version,
      rollout,
      shards: shards.map(toFile),
      chatTemplate,
      adapters: Object.fromEntries(named),
    };
  };
  try {
    const { name, sequence, expiresAt = null, releases, revoked = [] } = JSON.parse(text) as Payload;
    ensure(Number.isSafeInteger(sequence) && (expiresAt === null || typeof expiresAt === "number"));
    ensure(revoked.every((version) => typeof version === "string"));
    return { name, sequence, expiresAt, releases: releases.map(toRelease), revoked };
  } catch (cause) {
    throw refused(`it is signed, but malformed (${messageOf(cause)})`);
  }
}

export async function verifyManifest(
  text: string,
  { url, name, keys }: { url: string; name: string; keys: string[] },
): Promise<Manifest> {
  const { version, payload, signatures } = parse(text);
  if (typeof payload !== "string" || !Array.isArray(signatures))
    throw refused("the server sent something else; check its address");
  if (version !== 1) throw refused("it is in a newer format; update minnow-llm");
  const signers: string[] = [];
  for (const key of keys) {
    const signature: unknown = signatures.find((entry) => entry?.key === key)?.signature;
    if (isHex(signature, 64) && (await isSigned(payload, key, signature))) signers.push(key);
  }
  if (signers.length === 0) throw refused("it was changed after signing, or signed with another key");
  const manifest = { ...readPayload(payload, url), signers, digest: await sha256Hex(payload) };
  if (manifest.name !== name) throw refused(`it is for "${manifest.name}", not "${name}"`);
  if (manifest.expiresAt !== null && manifest.expiresAt < Date.now())
    throw refused("it has expired, or this device's clock is wrong");
  return manifest;
}

/**
 * Rejects a manifest that is no newer than the last one. A last one signed only by keys that are no longer
 * trusted is ignored, since a stolen key may have signed the highest sequence.
 */
export function ensureNotReplayed(next: Manifest, last: Manifest | undefined, keys: string[]): void {
  if (!last?.signers.some((key) => keys.includes(key)) || next.digest === last.digest) return;
  if (next.sequence <= last.sequence)
    throw refused(`its sequence is ${next.sequence}, and this device has seen ${last.sequence}`);
}
