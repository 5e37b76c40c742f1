// The playground's service worker. It caches the site's files for offline use, and adds the COOP and COEP
// headers for cross-origin isolation, which many static hosts cannot set.

/** The build prepends its definition to this script. */
declare const SITE: { version: string; files: string[] };

const worker = self as unknown as ServiceWorkerGlobalScope;
const PREFIX = `minnow-site ${worker.registration.scope} `;
const CACHE = PREFIX + SITE.version;
const PATHS = new Set(SITE.files.map((file) => new URL(file, location.href).pathname));

async function precache(): Promise<void> {
  const cache = await caches.open(CACHE);
  await cache.addAll([...PATHS].map((path) => new Request(path, { cache: "no-cache" })));
  await worker.skipWaiting();
}

async function activate(): Promise<void> {
  for (const name of await caches.keys())
    if (name.startsWith(PREFIX) && name !== CACHE) await caches.delete(name);
  await worker.clients.claim();
}

async function respond(path: string, request: Request): Promise<Response> {
  const response = await fetch(request).catch(
    async () => (await caches.match(path, { cacheName: CACHE })) ?? Response.error(),
  );
  if (!response.ok) return response;
  const headers = new Headers(response.headers);
  headers.set("Cross-Origin-Opener-Policy", "same-origin");
  headers.set("Cross-Origin-Embedder-Policy", "require-corp");
  return new Response(response.body, { headers });
}

worker.addEventListener("install", (event) => event.waitUntil(precache()));
worker.addEventListener("activate", (event) => event.waitUntil(activate()));
worker.addEventListener("fetch", (event) => {
  const { origin, pathname } = new URL(event.request.url);
  const path = pathname.replace(/\/$/, "/index.html");
  if (origin === location.origin && PATHS.has(path)) event.respondWith(respond(path, event.request));
});
