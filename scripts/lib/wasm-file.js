// Reads the parts of a wasm file that the build needs. Node 20 cannot compile every module, so it is not asked.

const CUSTOM_SECTION = 0;
const IMPORT_SECTION = 2;
const ELEMENT_SECTION = 9;
const CODE_SECTION = 10;
const [FUNCTION, TABLE, GLOBAL] = [0, 1, 3];
export const FUNCTION_NAMES = 1;

class Reader {
  #at = 0;
  #bytes;

  /** @param {Buffer} bytes */
  constructor(bytes) {
    this.#bytes = bytes;
  }

  /** In LEB128. */
  number() {
    for (let value = 0, scale = 1; ; scale *= 128) {
      const byte = this.#bytes.readUInt8(this.#at++);
      value += (byte & 127) * scale;
      if (byte < 128) return value;
    }
  }

  /** Bytes that follow their count. */
  bytes() {
    const size = this.number();
    this.#at += size;
    return this.#bytes.subarray(this.#at - size, this.#at);
  }

  /** @type {<T>(readItem: () => T) => T[]} */
  list(readItem) {
    return Array.from({ length: this.number() }, readItem);
  }

  /**
   * The remaining sections, or subsections, that have an id.
   * @param {number} wanted
   */
  sections(wanted) {
    const found = [];
    while (this.#at < this.#bytes.length) {
      const [id, bytes] = [this.number(), this.bytes()];
      if (id === wanted) found.push(new Reader(bytes));
    }
    return found;
  }
}

/** @type {(module: Buffer, id: number) => Reader[]} */
const sections = (module, id) => new Reader(module.subarray(8)).sections(id);

/**
 * Reads one import, and gives its kind.
 * @param {Reader} reader
 */
function readImport(reader) {
  reader.bytes();
  reader.bytes();
  const kind = reader.number();
  if (kind === TABLE || kind === GLOBAL) reader.number();
  const flags = reader.number();
  // Tables and memories have a minimum size, and with the first flag a maximum.
  if (kind !== FUNCTION && kind !== GLOBAL) Array.from({ length: 1 + (flags & 1) }, () => reader.number());
  return kind;
}

/**
 * The functions' bodies, and the index of the first, which follows those of the imports.
 * @param {Buffer} module
 */
export function readFunctions(module) {
  const imports = sections(module, IMPORT_SECTION).flatMap((reader) => reader.list(() => readImport(reader)));
  const bodies = sections(module, CODE_SECTION).flatMap((reader) => reader.list(() => reader.bytes()));
  return { first: imports.filter((kind) => kind === FUNCTION).length, bodies };
}

/**
 * By function index.
 * @param {Buffer} module
 * @returns {Map<number, string>}
 */
export function readFunctionNames(module) {
  const names = sections(module, CUSTOM_SECTION).filter((reader) => `${reader.bytes()}` === "name");
  const lists = names.flatMap((reader) => reader.sections(FUNCTION_NAMES));
  return new Map(lists.flatMap((reader) => reader.list(() => [reader.number(), `${reader.bytes()}`])));
}

/**
 * The indices of the functions that can be called through a pointer.
 * @param {Buffer} module
 */
export function readFunctionTable(module) {
  /** @param {Reader} reader */
  const readSegment = (reader) => {
    const hasTableIndex = reader.number() === 2;
    // Its offset is `i32.const N end`. A table's index comes before that, and the kind of element after.
    Array.from({ length: hasTableIndex ? 5 : 3 }, () => reader.number());
    return reader.list(() => reader.number());
  };
  const segments = sections(module, ELEMENT_SECTION).flatMap((reader) =>
    reader.list(() => readSegment(reader)),
  );
  return new Set(segments.flat());
}
