// `npm run build`: writes the package to dist/.

import { buildPackage, prepare } from "./lib/build.js";

prepare();
await buildPackage();
