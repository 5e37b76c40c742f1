// Implements the subset of the origin private file system (OPFS) that Minnow uses, on a real folder.

import { node } from "./builtins.js";

const fs = () => node().getBuiltinModule("node:fs");

const DOM_EXCEPTION_NAMES: Record<string, string> = {
  ENOENT: "NotFoundError",
  ENOSPC: "QuotaExceededError",
  EDQUOT: "QuotaExceededError",
  EFBIG: "QuotaExceededError",
  EBUSY: "NoModificationAllowedError",
};

/** Rethrows a file system error as the `DOMException` that a browser would throw. */
function withDomErrors<T>(action: () => T): T {
  try {
    return action();
  } catch (cause) {
    const { code = "", message } = cause as NodeJS.ErrnoException;
    throw new DOMException(message, DOM_EXCEPTION_NAMES[code] ?? "UnknownError");
  }
}

function readPart(path: string, start: number, end: number): Uint8Array<ArrayBuffer> {
  return withDomErrors(() => {
    const file = fs().openSync(path, "r");
    const bytes = new Uint8Array(end - start);
    try {
      let filled = 0;
      for (let count = -1; count !== 0; filled += count)
        count = fs().readSync(file, bytes, filled, bytes.length - filled, start + filled);
      return filled === bytes.length ? bytes : bytes.slice(0, filled);
    } finally {
      fs().closeSync(file);
    }
  });
}

/** Node closes what a worker leaves open. */
function syncHandle(path: string, flags: string) {
  const file = withDomErrors(() => fs().openSync(path, flags));
  return {
    getSize: () => fs().fstatSync(file).size,
    read: (into: Uint8Array, { at }: { at: number }) => fs().readSync(file, into, 0, into.length, at),
    write: (bytes: Uint8Array, { at }: { at: number }) =>
      withDomErrors(() => fs().writeSync(file, bytes, 0, bytes.length, at)),
    truncate: (size: number) => withDomErrors(() => fs().ftruncateSync(file, size)),
    flush: () => fs().fsyncSync(file),
    close: () => fs().closeSync(file),
  };
}

/** Node's own `openAsBlob` stops at 4 GiB. This one can also `open` the file, which then outlives its name. */
export function openBlob(path: string): File {
  const stats = withDomErrors(() => fs().statSync(path));
  if (!stats.isFile()) throw new DOMException(`${path} is not a file`, "TypeMismatchError");
  return {
    size: stats.size,
    lastModified: stats.mtimeMs,
    text: async () => new TextDecoder().decode(readPart(path, 0, stats.size)),
    slice: (start: number, end: number) => ({ arrayBuffer: async () => readPart(path, start, end).buffer }),
    open: () => syncHandle(path, "r"),
  } as unknown as File;
}

function fileHandle(path: string) {
  return {
    getFile: async () => openBlob(path),
    move: async (folder: { path: string }, name: string) =>
      withDomErrors(() => fs().renameSync(path, `${folder.path}/${name}`)),
    createSyncAccessHandle: async () => syncHandle(path, "r+"),
  };
}

export function openDirectory(path: string, create: boolean): FileSystemDirectoryHandle {
  withDomErrors(() =>
    create ? fs().mkdirSync(path, { recursive: true, mode: 0o700 }) : fs().statSync(path),
  );
  const names = () => withDomErrors(() => fs().readdirSync(path));
  const handle = {
    path,
    getDirectoryHandle: async (name: string, { create = false } = {}) =>
      openDirectory(`${path}/${name}`, create),
    async getFileHandle(name: string, { create = false } = {}) {
      withDomErrors(() => fs().closeSync(fs().openSync(`${path}/${name}`, create ? "a" : "r", 0o600)));
      return fileHandle(`${path}/${name}`);
    },
    removeEntry: async (name: string) =>
      withDomErrors(() => fs().rmSync(`${path}/${name}`, { recursive: true })),
    async *keys() {
      yield* names();
    },
    async *values() {
      yield* names().map((name) => fileHandle(`${path}/${name}`));
    },
  };
  return handle as unknown as FileSystemDirectoryHandle;
}
