// The code for images and speech that a text chat does not fetch. An extension's service worker cannot use `import()`, so
// minnow-llm/extension replaces these functions.

import { MinnowError, messageOf } from "../rpc/errors.js";

export const onDemand = {
  imageFiles: () => import("./image-files.js"),
  historyImages: () => import("../storage/history-images.js"),
  speech: () =>
    import("../speech/index.js").catch((cause: unknown) => {
      throw new MinnowError("backend-unavailable", `the code for speech did not load (${messageOf(cause)})`);
    }),
};
