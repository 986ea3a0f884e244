// Whether the studio answers, and whether it lets us in. Requests wait here until it does.

const RETRY_MS = 2000;

/** Something that holds requests back. It sends "change" when it begins and when it ends. */
class Obstacle extends EventTarget {
  /** @type {PromiseWithResolvers<void> | null} */
  #end = null;

  get isPresent() {
    return this.#end !== null;
  }

  /** Resolves when the obstacle is cleared. */
  raise() {
    if (this.#end) return this.#end.promise;
    this.#end = Promise.withResolvers();
    this.dispatchEvent(new Event("change"));
    return this.#end.promise;
  }

  clear() {
    this.#end?.resolve();
    this.#end = null;
    this.dispatchEvent(new Event("change"));
  }
}

export const outage = new Obstacle();
export const signedOut = new Obstacle();

/**
 * Waits for `work`, but not through an outage or a sign-in.
 * @param {unknown} work
 */
export async function unlessHeldBack(work) {
  const waiting = new AbortController();
  const heldBack = new Promise((resolve) => {
    for (const obstacle of [outage, signedOut]) {
      if (obstacle.isPresent) resolve(null);
      obstacle.addEventListener("change", resolve, { signal: waiting.signal });
    }
  });
  await Promise.race([work, heldBack]).finally(() => waiting.abort());
}

export async function tryToReconnect() {
  try {
    // The page itself needs no token.
    if ((await fetch("/icon.svg", { cache: "no-store" })).ok) outage.clear();
  } catch {
    // Still unreachable, as the banner says.
  }
}

setInterval(() => outage.isPresent && !document.hidden && tryToReconnect(), RETRY_MS);
