// What requests to the Hugging Face hub do differently.

import { isNode } from "../../node/builtins.js";
import { hubEndpoint, hubToken } from "../../node/hub.js";

const HUB = "https://huggingface.co";

export function endpoint(): string {
  return (isNode() && hubEndpoint()) || HUB;
}

/** The hub answers some sites' Referer with a bare 404. Other hosts keep theirs, since some require it. */
export function referrerPolicyFor(url: string): ReferrerPolicy {
  return /^https:\/\/([^/]+\.)?(huggingface|hf)\.co\//.test(url) ? "no-referrer" : "";
}

/** In Node, adds the user's token to a request to the hub that has none. */
export function withHubToken(url: string, headers: [string, string][]): [string, string][] {
  const isOnHub = [HUB, endpoint()].some((hub) => url.startsWith(`${hub}/`));
  const token = isNode() && isOnHub && !headers.some(([name]) => name === "authorization") && hubToken();
  return token ? [...headers, ["authorization", `Bearer ${token}`]] : headers;
}
