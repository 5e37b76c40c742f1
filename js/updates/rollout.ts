// Decides which release a device should have, by pins, revocations and staged roll-outs, and updates its
// state.

import { sha256Hex } from "../storage/sha256.js";
import type { Manifest, Release } from "./manifest.js";
import type { State } from "./state.js";

function contents({ version, shards, chatTemplate, adapters }: Release): string {
  const named = Object.entries(adapters).map(([name, { sha256 }]) => [name, sha256]);
  return JSON.stringify([version, shards.map(({ sha256 }) => sha256), chatTemplate, named.sort()]);
}

/** Compares two releases by their contents, ignoring their URLs. */
export function isSame(first: Release | undefined, second: Release | undefined): boolean {
  return (first && contents(first)) === (second && contents(second));
}

/**
 * This device's roll-out bucket, from 0 up to 100. It differs by version, so that the same devices are not
 * always first.
 */
async function rolloutBucket(seed: string, version: string): Promise<number> {
  return (100 * Number.parseInt((await sha256Hex(`${seed}\n${version}`)).slice(0, 8), 16)) / 2 ** 32;
}

export function isRevoked({ manifest }: State, version: string | undefined): boolean {
  return version !== undefined && (manifest?.revoked.includes(version) ?? false);
}

/** Finds a version among the installed and the listed releases, unless it is revoked. */
export function findVersion(state: State, version: string | undefined): Release | undefined {
  const known = [state.current, state.previous, ...(state.manifest?.releases ?? [])];
  return isRevoked(state, version)
    ? undefined
    : known.find((release) => release && release.version === version);
}

export async function targetRelease(state: State): Promise<Release | undefined> {
  const pinned = findVersion(state, state.pinned);
  if (pinned) return pinned;
  for (const release of state.manifest?.releases ?? []) {
    const { version, rollout } = release;
    if (isRevoked(state, version) || state.skipped.includes(version)) continue;
    if ((await rolloutBucket(state.seed, version)) < rollout) return release;
  }
  return state.current;
}

/**
 * Adopts a verified manifest. Revoked versions are dropped at once, and the others take the manifest's URLs.
 */
export function accept(state: State, manifest: Manifest): void {
  state.manifest = manifest;
  [state.current, state.previous] = [state.current, state.previous]
    .filter((release) => release && !isRevoked(state, release.version))
    .map((release) => manifest.releases.find((listed) => isSame(listed, release)) ?? release);
  if (isRevoked(state, state.pinned)) state.pinned = undefined;
}

/** Makes `release` current. A current version that failed to load does not replace the working `previous`. */
export function switchTo(state: State, release: Release): void {
  if (isSame(state.current, release)) return;
  const keepsPrevious =
    state.current?.version === state.failed && state.previous && !isSame(state.previous, release);
  if (!keepsPrevious) state.previous = state.current;
  state.current = release;
  state.failed = undefined;
}
