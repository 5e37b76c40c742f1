// minnow-llm/updates: installs, pins and rolls back the versions of a model that a signed manifest offers.

import { load } from "./client/load.js";
import { store } from "./client/store.js";
import type { LoadOptions, Model, Source } from "./client/types.js";
import {
  ensureKnownOptions,
  invalidArgument,
  PinnedSource,
  splitOptions,
  toHeaders,
  toUrl,
} from "./rpc/arguments.js";
import { callOnce } from "./rpc/connection.js";
import { MinnowError } from "./rpc/errors.js";
import { toAssetsUrl } from "./rpc/worker-script.js";
import { system } from "./storage/system.js";
import { ensureNotReplayed, type Release, toKeys, verifyManifest } from "./updates/manifest.js";
import { accept, findVersion, isRevoked, isSame, switchTo, targetRelease } from "./updates/rollout.js";
import { ChannelStateStore, partsOf, type State } from "./updates/state.js";

export interface ChannelOptions {
  /** The manifest's URL. */
  url: string | URL;
  /** The channel's name, as in the manifest. The installed versions are stored under it. */
  name: string;
  /** As `minnow keygen` printed it. A signature by any one of a list is enough. */
  publicKey: string | readonly string[];
  /** HTTP headers, which are sent only to the manifest's origin. */
  headers?: LoadOptions["headers"];
  /** As for `load`. A channel also uses a worker to fetch the manifest and to save its state. */
  assetsUrl?: LoadOptions["assetsUrl"];
}

export interface ChannelStatus {
  /** The version that `load` gives. */
  current?: string;
  /** The version that `rollBack` returns to. */
  previous?: string;
  pinned?: string;
  /** What `install` would switch to, by the last manifest that was accepted. */
  available?: { version: string; downloadBytes: number };
  /** Versions that the publisher has revoked. If one of them is running, load the channel again. */
  revoked: string[];
}

export type InstallOptions = Pick<LoadOptions, "signal" | "onProgress">;

export type ChannelLoadOptions = Omit<LoadOptions, (typeof PINNED_OPTIONS)[number]>;

export interface Channel {
  /** Loads the installed version, with no network. If there is none, it installs one. */
  load(options?: ChannelLoadOptions): Promise<Model>;
  /** Reports what is installed, with no network. */
  status(): Promise<ChannelStatus>;
  /** Fetches the manifest, and drops any version that it revokes. */
  check(options?: Pick<LoadOptions, "signal">): Promise<ChannelStatus>;
  /** Checks, downloads what is available, and switches to it. A model that is running keeps running. */
  install(options?: InstallOptions): Promise<ChannelStatus>;
  /** Switches to a version that is installed or listed, and stays on it until it is revoked. */
  pin(version: string, options?: InstallOptions): Promise<ChannelStatus>;
  unpin(): Promise<ChannelStatus>;
  /** Returns to the previous version. The one that it leaves is not offered again, except by `pin`. */
  rollBack(): Promise<ChannelStatus>;
}

const PINNED_OPTIONS = ["adapters", "cacheKey", "chatTemplate", "headers", "refresh", "sha256"] as const;

async function describe(state: State): Promise<ChannelStatus> {
  const { current, previous, pinned, manifest } = state;
  const status: ChannelStatus = {
    ...(current && { current: current.version }),
    ...(previous && { previous: previous.version }),
    ...(pinned !== undefined && { pinned }),
    revoked: [...(manifest?.revoked ?? [])],
  };
  const next = await targetRelease(state);
  if (!next || isSame(next, current)) return status;
  const stored = await store.list();
  const parts = await partsOf(next);
  const missing = ({ id, bytes }: (typeof parts)[number]) =>
    Math.max(0, bytes - (stored.find((model) => model.id === id)?.bytes ?? 0));
  const downloadBytes = parts.reduce((sum, part) => sum + missing(part), 0);
  return { ...status, available: { version: next.version, downloadBytes } };
}

/** Opens an update channel. Nothing is fetched until one of its methods needs it. */
export function openChannel(options: ChannelOptions): Channel {
  const { url: address, name, publicKey, headers: given, assetsUrl: assets, ...rest } = { ...options };
  ensureKnownOptions(rest, ["url", "name", "publicKey", "headers", "assetsUrl"]);
  if (typeof name !== "string" || name === "") throw invalidArgument("name must be the name in the manifest");
  const url = toUrl(address);
  const keys = toKeys(publicKey);
  const headers = toHeaders(given);
  const assetsUrl = toAssetsUrl(assets);
  if (!system().locks || !globalThis.crypto?.subtle)
    throw new MinnowError("backend-unavailable", "updates need a secure context, such as https:");
  const stateStore = new ChannelStateStore(name, assetsUrl, async (state) =>
    [state.current, state.previous, await targetRelease(state)].filter((release) => release !== undefined),
  );

  const change = (apply: (state: State) => void) =>
    stateStore.update(async (state) => {
      apply(state);
      return describe(state);
    });

  function argumentsFor(
    release: Release,
    more: LoadOptions,
    olderVersionReason?: string,
  ): [Source, LoadOptions] {
    const { version, shards, adapters, chatTemplate } = release;
    const named = Object.entries(adapters).map(([name, file]) => [name, new PinnedSource([file])]);
    const isSameOrigin = new URL(shards[0]?.url ?? url).origin === new URL(url).origin;
    return [
      new PinnedSource(shards, { name, version, olderVersionReason }) as unknown as Source,
      {
        ...(assetsUrl && { assetsUrl }),
        ...more,
        adapters: Object.fromEntries(named),
        ...(chatTemplate !== null && { chatTemplate }),
        ...(isSameOrigin && { headers }),
      },
    ];
  }

  const check: Channel["check"] = async (options) => {
    const text = await callOnce(
      "fetchText",
      { url, headers },
      { signal: splitOptions(options)[0], assetsUrl },
    );
    const manifest = await verifyManifest(text, { url, name, keys });
    return change((state) => {
      ensureNotReplayed(manifest, state.manifest, keys);
      accept(state, manifest);
    });
  };

  /**
   * Installs and loads the first version. Returns `undefined` if a check, in this tab or another, revoked it
   * during the download.
   */
  async function loadFirst(options: LoadOptions): Promise<Model | undefined> {
    await check(options);
    const release = await stateStore.update(targetRelease);
    if (!release)
      throw new MinnowError("signature", `the manifest offers no version of "${name}" that is not revoked`);
    const model = await load(...argumentsFor(release, options));
    let isKept = false;
    try {
      isKept = await stateStore.update(async (state) => {
        if (isRevoked(state, release.version)) return false;
        state.current ??= release;
        return true;
      });
      return isKept ? model : undefined;
    } finally {
      if (!isKept) await model.dispose();
    }
  }

  const loadInstalled: Channel["load"] = async (options = {}) => {
    const pinnedOption = PINNED_OPTIONS.find((option) => option in splitOptions(options)[1]);
    if (pinnedOption) throw invalidArgument(`the channel sets ${pinnedOption}, so its load does not take it`);
    const { current, previous, pinned, failed } = await stateStore.update(async (state) => state);
    if (!current) return (await loadFirst(options)) ?? loadInstalled(options);
    // The model has loaded, so a failure to save this note must not fail the load.
    const noteFailure = async (version: string | undefined) => {
      if (version === failed) return;
      await stateStore
        .update(async (state) => Object.assign(state, { failed: version }))
        .catch(() => undefined);
    };
    try {
      const model = await load(...argumentsFor(current, options));
      await noteFailure(undefined);
      return model;
    } catch (error) {
      if (!previous || pinned !== undefined || !(error instanceof MinnowError)) throw error;
      const why = `Version ${current.version} did not load (${error.message}), so this is ${previous.version}.`;
      const model = await load(...argumentsFor(previous, options, why)).catch((second: unknown) =>
        Promise.reject(second instanceof MinnowError ? error : second),
      );
      await noteFailure(current.version);
      return model;
    }
  };

  /** Downloads the release that `choose` returns, and switches to it if it is still the choice afterwards. */
  async function install(
    choose: (state: State) => Promise<Release | undefined>,
    options: InstallOptions = {},
    pinned?: string,
  ): Promise<ChannelStatus> {
    for (let fetched: Release | undefined; ; ) {
      const next = await stateStore.update(async (state) => {
        const release = await choose(state);
        if (release && !isSame(release, state.current) && !isSame(release, fetched)) return release;
        if (release) switchTo(state, release);
        state.pinned = pinned ?? state.pinned;
        return undefined;
      });
      if (!next) return stateStore.update(describe);
      await store.prefetch(...argumentsFor(next, options));
      fetched = next;
    }
  }

  return {
    load: loadInstalled,
    status: () => stateStore.update(describe),
    check,
    async install(options) {
      await check(options);
      return install(targetRelease, options);
    },
    async pin(version, options) {
      if (typeof version !== "string") throw invalidArgument("the version must be a string");
      if (!(await stateStore.update(async (state) => findVersion(state, version)))) await check(options);
      const choose = async (state: State) =>
        findVersion(state, version) ??
        Promise.reject(
          invalidArgument(`version "${version}" is revoked, or is neither installed nor listed`),
        );
      return install(choose, options, version);
    },
    unpin: () =>
      change((state) => {
        state.pinned = undefined;
      }),
    rollBack: () =>
      change((state) => {
        if (!state.current || !state.previous)
          throw invalidArgument("there is no previous version to roll back to");
        state.skipped.push(state.current.version);
        state.current = state.previous;
        state.previous = undefined;
        state.pinned = undefined;
      }),
  };
}
