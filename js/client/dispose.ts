// The key of the method that `await using` calls.

/**
 * In a browser with no `Symbol.asyncDispose`, compilers that transpile `await using` look for the registered
 * symbol.
 */
export const ASYNC_DISPOSE: typeof Symbol.asyncDispose =
  Symbol.asyncDispose ?? Symbol.for("Symbol.asyncDispose");
