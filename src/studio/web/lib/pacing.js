// When work is done: never two requests of a kind at once, none from a hidden tab, and one drawing a frame.
import { isAbort } from "./api.js";

/**
 * Gives a function that asks for `task` to run. If it is running, it runs once more afterwards.
 * The task can ask whether such a newer call waits, and then drop its own result.
 * @param {(isStale: () => boolean) => Promise<unknown>} task
 * @param {(error: unknown) => void} onError
 * @returns {() => Promise<void>} Resolves when nothing more waits.
 */
export function oneAtATime(task, onError) {
  let isWanted = false;
  /** @type {Promise<void> | null} */
  let running = null;
  async function drain() {
    while (isWanted) {
      isWanted = false;
      await task(() => isWanted).catch((error) => isAbort(error) || isWanted || onError(error));
    }
    running = null;
  }
  return () => {
    isWanted = true;
    running ??= drain();
    return running;
  };
}

/**
 * @param {() => unknown} action
 * @param {number} quietMs
 */
export function debounced(action, quietMs = 250) {
  let timer = 0;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(action, quietMs);
  };
}

/**
 * Gives a function that asks for `action` to run before the next frame: once, however often it is asked.
 * @param {() => unknown} action
 */
export function oncePerFrame(action) {
  let isAsked = false;
  return () => {
    if (isAsked) return;
    isAsked = true;
    requestAnimationFrame(() => {
      isAsked = false;
      action();
    });
  };
}

/**
 * Runs `task` now, and again `everyMs` after each end, until `signal` aborts.
 * @param {(isStale: () => boolean) => Promise<unknown>} task
 * @param {{signal: AbortSignal, everyMs: number | (() => number), onError: (error: unknown) => void}} options
 * @returns {() => Promise<void>} Runs it at once.
 */
export function poll(task, { signal, everyMs, onError }) {
  const run = oneAtATime(task, onError);
  let timer = 0;
  async function refresh() {
    if (signal.aborted) return;
    await run();
    clearTimeout(timer);
    timer = setTimeout(refreshIfVisible, typeof everyMs === "number" ? everyMs : everyMs());
  }
  const refreshIfVisible = () => document.hidden || refresh();
  document.addEventListener("visibilitychange", refreshIfVisible, { signal });
  refresh();
  return refresh;
}

/**
 * Gives a function that aborts the signal it gave before, and gives a new one.
 * @param {AbortSignal} outer Aborts them all.
 */
export function successiveSignals(outer = new AbortController().signal) {
  let current = new AbortController();
  return () => {
    current.abort();
    current = new AbortController();
    return AbortSignal.any([outer, current.signal]);
  };
}
