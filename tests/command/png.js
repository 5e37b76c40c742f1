// Writes pictures for the command to read.

import { crc32, deflateSync } from "node:zlib";

/** A square PNG, whose pixels are `shade(x, y)`. */
export function greyPng(side, shade) {
  const word = (value) => Buffer.from(Uint32Array.of(value).buffer).reverse();
  const chunk = (type, data) => {
    const body = Buffer.concat([Buffer.from(type), data]);
    return [word(data.length), body, word(crc32(body))];
  };
  // Each row starts with the number of its filter, and 0 is none.
  const row = (_, y) => Uint8Array.from({ length: 1 + side }, (_, at) => (at ? shade(at - 1, y) : 0));
  return Buffer.concat([
    Buffer.from("89504e470d0a1a0a", "hex"),
    ...chunk("IHDR", Buffer.concat([word(side), word(side), Buffer.of(8, 0, 0, 0, 0)])),
    ...chunk("IDAT", deflateSync(Buffer.concat(Array.from({ length: side }, row)))),
    ...chunk("IEND", Buffer.of()),
  ]);
}
