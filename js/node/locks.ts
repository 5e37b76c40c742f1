// Web Locks between Node's threads and processes. The system holds them, so one is freed however its holder ends.

import { folderName } from "../names.js";
import { node } from "./builtins.js";
import { claimHolderFile } from "./holder-file.js";

const RETRY_MS = 25;
/** O_EXLOCK, which Node does not name. */
const LOCK_ON_OPEN = 0x20;

type Release = () => unknown;

/** Only one listener can have a name, and these names are not files, so none is ever left behind. */
function holdName(name: string): Promise<Release | undefined> {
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

function holdFile(folder: string, name: string): Release | undefined {
  const fs = node().getBuiltinModule("node:fs");
  fs.mkdirSync(folder, { recursive: true, mode: 0o700 });
  try {
    const file = fs.openSync(
      `${folder}/${name}`,
      fs.constants.O_CREAT | fs.constants.O_NONBLOCK | LOCK_ON_OPEN,
    );
    return () => fs.closeSync(file);
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code !== "EAGAIN") throw error;
    return undefined;
  }
}

async function trySystemLock(folder: string, key: string): Promise<Release | undefined> {
  const [name, { platform }] = [`minnow-${await folderName(`${folder}\n${key}`)}`, node()];
  if (platform === "win32") return holdName(`\\\\.\\pipe\\${name}`);
  // Versions of Node pad a shorter name differently.
  if (platform === "linux" || platform === "android") return holdName(`\0${name}`.padEnd(107, "-"));
  return holdFile(`${folder}/locks`, name);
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
  async function request(key: string, ...rest: [Work] | [LockOptions, Work]): Promise<unknown> {
    const [{ signal, ifAvailable }, work] = rest.length === 1 ? [{} as LockOptions, rest[0]] : rest;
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
