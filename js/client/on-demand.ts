// The code for images that a text chat does not fetch. An extension's service worker cannot use `import()`, so
// minnow-llm/extension replaces these functions.

export const onDemand = {
  imageFiles: () => import("./image-files.js"),
  historyImages: () => import("../storage/history-images.js"),
};
