// Web Locks for Node's threads and processes. They are operating system locks, so they are released however
// the holder exits.

import { sha256Hex } from "../storage/sha256.js";
import { node } from "./builtins.js";
import { claimHolderFile } from "./lock-file.js";

const RETRY_MS = 25;
/** Node has no constant for it. */
const O_EXLOCK = 0x20;

type Release = () => unknown;

/**
 * Locks by listening on a named pipe or an abstract socket. Only one listener can have a name, and no file is
 * left behind.
 */
function lockSocket(name: string): Promise<Release | undefined> {
  const server = node()
    .getBuiltinModule("node:net")
    .createServer((socket) => socket.destroy());
  return new Promise((resolve, reject) => {
    server.on("error", (error: NodeJS.ErrnoException) =>
      error.code === "EADDRINUSE" ? resolve(undefined) : reject(error),
    );
    // Otherwise a cluster's workers would share it.
    server.listen({ path: name, exclusive: true }, () => resolve(() => server.close()));
  });
}

/** Locks by opening a file with O_EXLOCK, on macOS and the BSDs. */
function lockFile(folder: string, name: string): Release | undefined {
  const fs = node().getBuiltinModule("node:fs");
  fs.mkdirSync(folder, { recursive: true, mode: 0o700 });
  try {
    const file = fs.openSync(`${folder}/${name}`, fs.constants.O_CREAT | fs.constants.O_NONBLOCK | O_EXLOCK);
    return () => fs.closeSync(file);
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code !== "EAGAIN") throw error;
    return undefined;
  }
}

async function trySystemLock(folder: string, key: string): Promise<Release | undefined> {
  const name = `minnow-${await sha256Hex(`${folder}\n${key}`)}`;
  const { platform } = node();
  if (platform === "win32") return lockSocket(`\\\\.\\pipe\\${name}`);
  // Versions of Node pad a shorter name differently.
  if (platform === "linux" || platform === "android") return lockSocket(`\0${name}`.padEnd(107, "-"));
  return lockFile(`${folder}/locks`, name);
}

async function tryLock(folder: string, key: string): Promise<Release | undefined> {
  const releaseLock = await trySystemLock(folder, key);
  const releaseFile = releaseLock && (await claimHolderFile(folder, key));
  if (!releaseFile) return void releaseLock?.();
  return () => {
    releaseFile();
    releaseLock();
  };
}

export function locksFor(folder: string): LockManager {
  type Work = (lock: object | null) => unknown;
  async function request(key: string, { signal, ifAvailable }: LockOptions, work: Work): Promise<unknown> {
    for (; ; await new Promise((resolve) => setTimeout(resolve, RETRY_MS))) {
      signal?.throwIfAborted();
      const release = await tryLock(folder, key);
      try {
        if (release || ifAvailable) return await work(release ? {} : null);
      } finally {
        release?.();
      }
    }
  }
  return { request } as LockManager;
}
