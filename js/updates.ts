// minnow-llm/updates: installs the versions of a model that a signed manifest offers.

import { invalid, Pinned, splitOptions, toHeaders, toUrl } from "./arguments.js";
import { callOnce } from "./connection.js";
import { MinnowError } from "./errors.js";
import { load } from "./load.js";
import { store } from "./store.js";
import { system } from "./system.js";
import type { LoadOptions, Model, Source } from "./types.js";
import { accept, findVersion, isRevoked, isSame, switchTo, wanted } from "./updates/choice.js";
import { ensureNotReplayed, type Release, toKeys, verifyManifest } from "./updates/manifest.js";
import { Ledger, partsOf, type State } from "./updates/state.js";

export interface ChannelOptions {
  /** The manifest's. */
  url: string | URL;
  /** The name in the manifest. What is installed is remembered under it. */
  name: string;
  /** As `minnow keygen` printed it. A signature by any one of a list is enough. */
  publicKey: string | readonly string[];
  /** They go only to the manifest's origin. */
  headers?: LoadOptions["headers"];
}

export interface ChannelStatus {
  /** The version that `load` gives. */
  current?: string;
  /** The version that `rollBack` returns to. */
  previous?: string;
  pinned?: string;
  /** What `install` would switch to, by the last manifest that was accepted. */
  available?: { version: string; downloadBytes: number };
  /** A model of one of these versions that is running should be loaded again. */
  revoked: string[];
}

export type InstallOptions = Pick<LoadOptions, "signal" | "onProgress">;

export type ChannelLoadOptions = Omit<LoadOptions, (typeof PINNED_OPTIONS)[number]>;

export interface Channel {
  /** Loads the installed version, with no network. If there is none, it installs one. */
  load(options?: ChannelLoadOptions): Promise<Model>;
  /** What is installed, with no network. */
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
  const next = await wanted(state);
  if (!next || isSame(next, current)) return status;
  const [stored, parts] = [await store.list(), await partsOf(next)];
  const missing = ({ id, bytes }: (typeof parts)[number]) =>
    Math.max(0, bytes - (stored.find((model) => model.id === id)?.bytes ?? 0));
  const downloadBytes = parts.reduce((sum, part) => sum + missing(part), 0);
  return { ...status, available: { version: next.version, downloadBytes } };
}

export function openChannel(options: ChannelOptions): Channel {
  const { url: address, name, publicKey, headers: given, ...rest } = { ...options };
  const [unknown] = Object.keys(rest);
  if (unknown) throw invalid(`unknown option "${unknown}"; the choices are url, name, publicKey, headers`);
  if (typeof name !== "string" || name === "") throw invalid("name must be the name in the manifest");
  const [url, keys, headers] = [toUrl(address), toKeys(publicKey), toHeaders(given)];
  if (!system().locks || !globalThis.crypto?.subtle)
    throw new MinnowError("backend-unavailable", "updates need a secure context, such as https:");
  const ledger = new Ledger(name, async (state) =>
    [state.current, state.previous, await wanted(state)].filter((release) => release !== undefined),
  );

  const change = (apply: (state: State) => void) =>
    ledger.update(async (state) => {
      apply(state);
      return describe(state);
    });

  function argumentsFor(release: Release, more: LoadOptions, whyOlder?: string): [Source, LoadOptions] {
    const { version, shards, adapters, chatTemplate } = release;
    const named = Object.entries(adapters).map(([name, file]) => [name, new Pinned([file])]);
    const isHome = new URL(shards[0]?.url ?? url).origin === new URL(url).origin;
    return [
      new Pinned(shards, { name, version, whyOlder }) as unknown as Source,
      {
        ...more,
        adapters: Object.fromEntries(named),
        ...(chatTemplate !== null && { chatTemplate }),
        ...(isHome && { headers }),
      },
    ];
  }

  const check: Channel["check"] = async (options) => {
    const text = await callOnce("fetchText", { url, headers }, { signal: splitOptions(options)[0] });
    const manifest = await verifyManifest(text, { url, name, keys });
    return change((state) => {
      ensureNotReplayed(manifest, state.manifest, keys);
      accept(state, manifest);
    });
  };

  /** Gives `undefined` if the release was revoked while it downloaded, by a check in this tab or another. */
  async function loadFirst(options: LoadOptions): Promise<Model | undefined> {
    await check(options);
    const release = await ledger.update(wanted);
    if (!release)
      throw new MinnowError("signature", `the manifest offers no version of "${name}" that is not revoked`);
    const model = await load(...argumentsFor(release, options));
    let isKept = false;
    try {
      isKept = await ledger.update(async (state) => {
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
    if (pinnedOption) throw invalid(`the channel sets ${pinnedOption}, so its load does not take it`);
    const { current, previous, pinned, failed } = await ledger.update(async (state) => state);
    if (!current) return (await loadFirst(options)) ?? loadInstalled(options);
    // The model has loaded, so a failure to take note of that is no reason to lose it.
    const noteFailure = async (version: string | undefined) => {
      if (version === failed) return;
      await ledger.update(async (state) => Object.assign(state, { failed: version })).catch(() => undefined);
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

  /** Downloads what `choose` gives, and switches to it if that is still the choice afterwards. */
  async function install(
    choose: (state: State) => Promise<Release | undefined>,
    options: InstallOptions = {},
    pinned?: string,
  ): Promise<ChannelStatus> {
    for (let fetched: Release | undefined; ; ) {
      const next = await ledger.update(async (state) => {
        const release = await choose(state);
        if (release && !isSame(release, state.current) && !isSame(release, fetched)) return release;
        if (release) switchTo(state, release);
        state.pinned = pinned ?? state.pinned;
        return undefined;
      });
      if (!next) return ledger.update(describe);
      await store.prefetch(...argumentsFor(next, options));
      fetched = next;
    }
  }

  return {
    load: loadInstalled,
    status: () => ledger.update(describe),
    check,
    async install(options) {
      await check(options);
      return install(wanted, options);
    },
    async pin(version, options) {
      if (typeof version !== "string") throw invalid("the version must be a string");
      if (!(await ledger.update(async (state) => findVersion(state, version)))) await check(options);
      const choose = async (state: State) =>
        findVersion(state, version) ??
        Promise.reject(invalid(`version "${version}" is revoked, or is neither installed nor listed`));
      return install(choose, options, version);
    },
    unpin: () =>
      change((state) => {
        state.pinned = undefined;
      }),
    rollBack: () =>
      change((state) => {
        if (!state.current || !state.previous) throw invalid("there is no previous version to roll back to");
        state.skipped.push(state.current.version);
        [state.current, state.previous, state.pinned] = [state.previous, undefined, undefined];
      }),
  };
}
