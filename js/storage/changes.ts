// Tells the origin's tabs, this one included, that a saved session has changed. node/changes.ts does the same
// between processes.

const CHANNEL = "minnow/session-changes";

export interface Changes {
  /** `folder` is the saved session's. */
  announceChange(folder: string): void;
  /** Returns a function that stops watching. */
  watchChanges(listener: (folder: string) => void): () => void;
}

export const browserChanges: Changes = {
  announceChange(folder) {
    const channel = new BroadcastChannel(CHANNEL);
    channel.postMessage(folder);
    channel.close();
  },
  watchChanges(listener) {
    const channel = new BroadcastChannel(CHANNEL);
    channel.onmessage = ({ data }) => listener(data);
    return () => channel.close();
  },
};
