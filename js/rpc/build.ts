// The identity of this build of the package.

/**
 * The RPC protocol is private, so both ends must come from the same build. scripts/lib/build.js replaces this
 * value with a digest of the package's files.
 */
export const BUILD: string = "unstamped";
