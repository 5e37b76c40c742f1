// The owning tab's side: loads the model, and passes every tab's calls to its worker.

import type { ModelInfo, Progress } from "../client/types.js";
import type { Listeners } from "../rpc/client.js";
import type { Connection } from "../rpc/connection.js";
import { MinnowError } from "../rpc/errors.js";
import type { RpcCancel, RpcRequest } from "../rpc/protocol.js";
import { RpcServer, type ServedCall } from "../rpc/server.js";
import { type Channel, type FromOwner, type GroupMessage, openChannel } from "./protocol.js";

export interface OwnerHooks {
  /** Loads the model in this tab. */
  start(listeners: Listeners): Promise<[Connection, ModelInfo]>;
  onLoadError(error: unknown): void;
  onCrash(): void;
}

export class Owner {
  readonly #serving = new AbortController();
  readonly #links = new Map<Channel<FromOwner>, AbortController>();
  /** Of the tabs whose `load` is waiting. */
  readonly #progressListeners = new Set<ServedCall["onProgress"]>();
  /** It never settles if the load fails: the next owner gets the calls that were waiting. */
  readonly #loading: Promise<Connection>;
  #connection: Connection | undefined;
  #info: ModelInfo | undefined;
  #progress: Progress | undefined;

  constructor(groupName: string, term: string, hooks: OwnerHooks) {
    const { signal } = this.#serving;
    const group = openChannel<GroupMessage>(groupName, signal, (message) => {
      if (message.type === "who-owns") group.post({ type: "owner", term });
      else if (message.type === "connect" && message.term === term) this.#serve(message.link);
    });
    group.post({ type: "owner", term });
    this.#loading = new Promise((resolve) => {
      this.#load(hooks).then(resolve, (error: unknown) => signal.aborted || hooks.onLoadError(error));
    });
  }

  /** Ends the workers at once, for a tab that may be about to freeze. */
  stop(): void {
    this.#stopServing();
    this.#connection?.close(new MinnowError("disposed", "another tab owns the model"));
  }

  async dispose(): Promise<void> {
    this.#stopServing();
    await this.#connection?.dispose();
  }

  #stopServing(): void {
    this.#serving.abort();
    for (const connected of this.#links.values()) connected.abort();
  }

  async #load({ start, onCrash }: OwnerHooks): Promise<Connection> {
    const onProgress = (progress: Progress) => {
      this.#progress = progress;
      for (const listener of this.#progressListeners) listener(progress);
    };
    const [connection, info] = await start({ signal: this.#serving.signal, onProgress });
    this.#connection = connection;
    connection.onInfo = (info) => {
      this.#info = info;
      this.#postToAll({ type: "info", info });
    };
    connection.onCrash = ({ code, message }) => {
      this.#postToAll({ type: "crashed", code, message });
      onCrash();
    };
    connection.onInfo(info);
    return connection;
  }

  #postToAll(message: FromOwner): void {
    for (const link of this.#links.keys()) link.post(message);
  }

  #serve(name: string): void {
    const connected = new AbortController();
    const { signal } = connected;
    const link = openChannel<FromOwner, RpcRequest | RpcCancel>(name, signal, (message) =>
      server.receive(message),
    );
    const server = new RpcServer(link.post, (request, call) => this.#forward(request, call));
    this.#links.set(link, connected);
    signal.addEventListener("abort", () => {
      this.#links.delete(link);
      server.close();
    });
    // The lock comes free when its tab leaves, closes or crashes.
    const disconnect = () => connected.abort();
    navigator.locks.request(name, { signal }, disconnect).catch(disconnect);
    link.post({ type: "connected" });
    if (this.#info) link.post({ type: "info", info: this.#info });
  }

  async #forward({ type, argument }: RpcRequest, { listeners, onProgress }: ServedCall): Promise<unknown> {
    if (type === "attach" && !this.#connection) {
      if (this.#progress) onProgress(this.#progress);
      this.#progressListeners.add(onProgress);
    }
    const connection = await this.#loading;
    this.#progressListeners.delete(onProgress);
    return connection.call(type, argument, listeners);
  }
}
