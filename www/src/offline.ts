// Starts the service worker, which keeps the site's files and adds the headers that threads need.

export function workOffline(isIdle: () => boolean): void {
  // There is none outside a secure context, or in some private windows.
  navigator.serviceWorker?.register("service-worker.js").catch(() => undefined);
  // The headers count only from the next load of the page.
  navigator.serviceWorker?.addEventListener("controllerchange", () => {
    if (!crossOriginIsolated && isIdle()) location.reload();
  });
}
