// `--against COMMIT_OR_TARBALL`: another version of the package, which takes turns with this one.

import { existsSync, mkdirSync, rmSync, writeFileSync } from "node:fs";
import { basename, dirname, join, resolve } from "node:path";
import { filesDigest } from "../lib/files.js";
import { attempt, cacheFolder, fail, run } from "../lib/shell.js";

/**
 * Gives the `dist` folder of a commit, or of a tarball from `npm pack`. It is kept in the cache.
 * @param {string} version
 */
export function packageOf(version) {
  const tarball = resolve(process.env.INIT_CWD ?? ".", version);
  const isTarball = existsSync(tarball);
  const id = isTarball
    ? filesDigest(dirname(tarball), [basename(tarball)])
    : (attempt("git", ["rev-parse", "--verify", "--end-of-options", `${version}^{commit}`]) ??
      fail(`--against takes a commit or a tarball, and "${version}" is neither`));
  const folder = join(cacheFolder, "against", id);
  const stamp = join(folder, "is-built");
  if (!existsSync(stamp)) {
    mkdirSync(folder, { recursive: true });
    const archive = isTarball ? tarball : join(folder, "source.tar");
    if (!isTarball) run("git", ["archive", "--prefix=package/", "--output", archive, id]);
    run("tar", ["-xf", archive, "-C", folder, "--strip-components=1"]);
    if (!isTarball) run(process.execPath, [join("scripts", "build.js")], { cwd: folder });
    rmSync(join(folder, "target"), { recursive: true, force: true });
    writeFileSync(stamp, "");
  }
  return join(folder, "dist");
}
