// Keeps the site's files for when there is no network, and adds the headers that isolate a page, which many static hosts
// cannot.

/** The build puts it in front of this script. */
declare const SITE: { version: string; files: string[] };

const worker = self as unknown as ServiceWorkerGlobalScope;
const PREFIX = `minnow-site ${worker.registration.scope} `;
const CACHE = PREFIX + SITE.version;
const PATHS = new Set(SITE.files.map((file) => new URL(file, location.href).pathname));

async function keepFiles(): Promise<void> {
  const cache = await caches.open(CACHE);
  await cache.addAll([...PATHS].map((path) => new Request(path, { cache: "no-cache" })));
  await worker.skipWaiting();
}

async function takeOver(): Promise<void> {
  for (const name of await caches.keys())
    if (name.startsWith(PREFIX) && name !== CACHE) await caches.delete(name);
  await worker.clients.claim();
}

async function answer(path: string, request: Request): Promise<Response> {
  const response = await fetch(request).catch(
    async () => (await caches.match(path, { cacheName: CACHE })) ?? Response.error(),
  );
  if (!response.ok) return response;
  const headers = new Headers(response.headers);
  headers.set("Cross-Origin-Opener-Policy", "same-origin");
  headers.set("Cross-Origin-Embedder-Policy", "require-corp");
  return new Response(response.body, { headers });
}

worker.addEventListener("install", (event) => event.waitUntil(keepFiles()));
worker.addEventListener("activate", (event) => event.waitUntil(takeOver()));
worker.addEventListener("fetch", (event) => {
  const { origin, pathname } = new URL(event.request.url);
  const path = pathname.replace(/\/$/, "/index.html");
  if (origin === location.origin && PATHS.has(path)) event.respondWith(answer(path, event.request));
});
