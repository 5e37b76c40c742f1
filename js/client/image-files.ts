// Writes an image as a file, or as a data URL. Only some uses of images need it, so it is loaded on demand.

import type { Pixels, StoredImage } from "../rpc/images.js";

const PNG_SIGNATURE = Uint8Array.of(0x89, 0x50, 0x4e, 0x47, 0x0d, 0x0a, 0x1a, 0x0a);

/** 8 bits a channel, RGBA, and the only methods of compression and filtering, not interlaced. */
const PNG_FORMAT = [8, 6, 0, 0, 0];

const CRC_TABLE = Uint32Array.from({ length: 256 }, (_, byte) => {
  let crc = byte;
  for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (crc & 1 ? 0xedb88320 : 0);
  return crc;
});

const bigEndian = (value: number) => [24, 16, 8, 0].map((shift) => (value >>> shift) & 0xff);

function pngChunk(name: string, data: ArrayLike<number>): Uint8Array<ArrayBuffer> {
  const chunk = new Uint8Array(12 + data.length);
  chunk.set([...bigEndian(data.length), ...new TextEncoder().encode(name)]);
  chunk.set(data, 8);
  const step = (crc: number, byte: number) => (crc >>> 8) ^ (CRC_TABLE[(crc ^ byte) & 0xff] ?? 0);
  chunk.set(bigEndian(~chunk.subarray(4, -4).reduce(step, ~0)), 8 + data.length);
  return chunk;
}

/** Node has no canvas to do this, and a browser's would round the colours of translucent pixels. */
export async function toPng({ data, width, height }: Pixels): Promise<Blob> {
  const rowBytes = 4 * width;
  // Each row starts with its filter, where 0 is none.
  const rows = new Uint8Array((1 + rowBytes) * height);
  for (let row = 0; row < height; row++)
    rows.set(data.subarray(row * rowBytes, (row + 1) * rowBytes), 1 + row * (1 + rowBytes));
  const deflated = new Response(new Blob([rows]).stream().pipeThrough(new CompressionStream("deflate")));
  const chunks = [
    pngChunk("IHDR", [...bigEndian(width), ...bigEndian(height), ...PNG_FORMAT]),
    pngChunk("IDAT", new Uint8Array(await deflated.arrayBuffer())),
    pngChunk("IEND", []),
  ];
  return new Blob([PNG_SIGNATURE, ...chunks], { type: "image/png" });
}

/** A file's bytes come with no media type, and a server may insist on one. */
const SIGNATURES = { png: /^.PNG/, jpeg: /^\xff\xd8/, gif: /^GIF8/, webp: /^RIFF.{4}WEBP/s };

/** Few enough to be a call's arguments. */
const BYTES_PER_CALL = 1 << 14;

export async function toDataUrl(image: StoredImage): Promise<string> {
  const file = image instanceof Blob ? image : await toPng(image);
  const bytes = new Uint8Array(await file.arrayBuffer());
  let text = "";
  for (let at = 0; at < bytes.length; at += BYTES_PER_CALL)
    text += String.fromCharCode(...bytes.subarray(at, at + BYTES_PER_CALL));
  const [format] = Object.entries(SIGNATURES).find(([, signature]) => signature.test(text)) ?? [];
  return `data:${format ? `image/${format}` : file.type};base64,${btoa(text)}`;
}
