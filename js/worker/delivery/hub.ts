// The endpoint, token and referrer policy for requests to the Hugging Face hub. The runtime parses `hf:`
// names and the hub's listings.

import { isNode } from "../../node/builtins.js";
import { hubEndpoint, hubToken } from "../../node/hub.js";

/** `HF_ENDPOINT` in Node. If it is `undefined`, the runtime uses the public hub. */
export function customEndpoint(): string | undefined {
  return isNode() ? hubEndpoint() : undefined;
}

/** The hub answers some sites' Referer with a bare 404. Other hosts keep theirs, since some require it. */
export function referrerPolicyFor(url: string): ReferrerPolicy {
  return /^https:\/\/([^/]+\.)?(huggingface|hf)\.co\//.test(url) ? "no-referrer" : "";
}

/** In Node, adds the user's token to a request to the hub that has none. */
export function withHubToken(url: string, headers: [string, string][]): [string, string][] {
  const endpoint = customEndpoint();
  const isOnHub = /^https:\/\/huggingface\.co\//.test(url) || (endpoint && url.startsWith(`${endpoint}/`));
  const token = isNode() && isOnHub && !headers.some(([name]) => name === "authorization") && hubToken();
  return token ? [...headers, ["authorization", `Bearer ${token}`]] : headers;
}
