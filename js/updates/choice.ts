// Which release a device should have, and how its state moves from one to another.

import { folderName } from "../names.js";
import type { Manifest, Release } from "./manifest.js";
import type { State } from "./state.js";

function contents({ version, shards, chatTemplate, adapters }: Release): string {
  const named = Object.entries(adapters).map(([name, { sha256 }]) => [name, sha256]);
  return JSON.stringify([version, shards.map(({ sha256 }) => sha256), chatTemplate, named.sort()]);
}

/** Wherever their files are served from. */
export function isSame(first: Release | undefined, second: Release | undefined): boolean {
  return (first && contents(first)) === (second && contents(second));
}

/** From 0 up to 100. It differs by version, so that the same devices are not always first. */
async function placeInRollout(seed: string, version: string): Promise<number> {
  return (100 * Number.parseInt((await folderName(`${seed}\n${version}`)).slice(0, 8), 16)) / 2 ** 32;
}

export function isRevoked({ manifest }: State, version: string | undefined): boolean {
  return version !== undefined && (manifest?.revoked.includes(version) ?? false);
}

/** Among those that are installed or listed. */
export function findVersion(state: State, version: string | undefined): Release | undefined {
  const known = [state.current, state.previous, ...(state.manifest?.releases ?? [])];
  return isRevoked(state, version)
    ? undefined
    : known.find((release) => release && release.version === version);
}

export async function wanted(state: State): Promise<Release | undefined> {
  const pinned = findVersion(state, state.pinned);
  if (pinned) return pinned;
  for (const release of state.manifest?.releases ?? []) {
    const { version, rollout } = release;
    if (isRevoked(state, version) || state.skipped.includes(version)) continue;
    if ((await placeInRollout(state.seed, version)) < rollout) return release;
  }
  return state.current;
}

/** Revoked versions are dropped at once. The others take the manifest's addresses. */
export function accept(state: State, manifest: Manifest): void {
  state.manifest = manifest;
  [state.current, state.previous] = [state.current, state.previous]
    .filter((release) => release && !isRevoked(state, release.version))
    .map((release) => manifest.releases.find((listed) => isSame(listed, release)) ?? release);
  if (isRevoked(state, state.pinned)) state.pinned = undefined;
}

/** A version that does not load never takes the place of the one that stands in for it. */
export function switchTo(state: State, release: Release): void {
  if (isSame(state.current, release)) return;
  const keepsPrevious =
    state.current?.version === state.failed && state.previous && !isSame(state.previous, release);
  if (!keepsPrevious) state.previous = state.current;
  state.current = release;
  state.failed = undefined;
}
