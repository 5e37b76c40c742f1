// How the tabs that share a model talk.
//
// A model's group has a name, which is that of a Web Lock and of a `BroadcastChannel`. Every tab waits for the
// lock, and its holder is the owner: it loads the model and serves all the tabs, itself included.
//
// While it owns the model, a tab also holds a lock with a unique name, its term. The next owner steals that
// too, so a tab that has thawed cannot pass for the owner.
//
// Each tab has a link to the owner: a channel of its own for the RPC, and a lock of the same name that tells
// the owner when the tab has gone. A new owner means a new link, so nothing more is heard from the old one.

import type { ErrorCode } from "../rpc/errors.js";
import type { RpcResponse } from "../rpc/protocol.js";

export type GroupMessage =
  { type: "who-owns" } | { type: "owner"; term: string } | { type: "connect"; term: string; link: string };

export type FromOwner =
  | RpcResponse
  | { type: "connected" }
  /** The engine has crashed, and the owner is stepping down. */
  | { type: "crashed"; code: ErrorCode; message: string };

export interface Channel<Sent> {
  post(message: Sent): void;
}

/** The channel closes when `signal` aborts, and posting then does nothing. */
export function openChannel<Sent, Received = Sent>(
  name: string,
  signal: AbortSignal,
  onMessage: (message: Received) => void,
): Channel<Sent> {
  const channel = new BroadcastChannel(name);
  channel.onmessage = ({ data }) => onMessage(data);
  signal.addEventListener("abort", () => channel.close());
  return { post: (message) => signal.aborted || channel.postMessage(message) };
}
