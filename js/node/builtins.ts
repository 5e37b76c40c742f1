// Reaches Node's modules with no `import`, which a bundler would try to follow.

/// <reference types="node" />

/** Read indirectly, since bundlers inject a polyfill where they see the global `process`. */
function nodeProcess(): NodeJS.Process | undefined {
  return Reflect.get(globalThis, "process");
}

/** Electron's pages have Node's modules too, but a browser's workers and storage. */
export function isNode(): boolean {
  const process = nodeProcess();
  return (
    typeof process?.getBuiltinModule === "function" && !/renderer|worker/.test(Reflect.get(process, "type"))
  );
}

export function node(): NodeJS.Process {
  return nodeProcess() as NodeJS.Process;
}
