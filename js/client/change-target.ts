// The `change` event of a session, and of `sessions`.

import type { ChangeTarget } from "./types.js";

/**
 * Makes an `EventTarget` with these members. Its methods are bound, like the package's others. Nothing is
 * watched until `onFirstListener` is called, so an object that nobody listens to can be garbage collected.
 */
export function createChangeTarget<T extends object>(
  members: T,
  onFirstListener: () => void,
): T & ChangeTarget {
  const target = new EventTarget();
  const add = target.addEventListener.bind(target);
  let isWatching = false;
  let handler: ChangeTarget["onchange"] = null;
  const callHandler = (event: Event) => handler?.(event);
  const events: ChangeTarget = {
    addEventListener(type, listener, options) {
      add(type, listener, options);
      if (!isWatching) onFirstListener();
      isWatching = true;
    },
    removeEventListener: target.removeEventListener.bind(target),
    dispatchEvent: target.dispatchEvent.bind(target),
    get onchange() {
      return handler;
    },
    set onchange(next) {
      handler = next;
      events.addEventListener("change", callHandler);
    },
  };
  return Object.defineProperties(target, {
    ...Object.getOwnPropertyDescriptors(members),
    ...Object.getOwnPropertyDescriptors(events),
  }) as T & ChangeTarget;
}
