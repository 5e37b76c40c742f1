// SHA-256 of text, through WebCrypto.

/** The digest in hex. The store uses it to turn any key into a valid folder name. */
export async function sha256Hex(key: string): Promise<string> {
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", new TextEncoder().encode(key)));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}
