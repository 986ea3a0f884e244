// What a run's chat keeps across a reload. It lasts as long as the browser's tab.

/** @import { Turn } from "./conversation.js" */

/**
 * @typedef {object} SavedChat
 * @property {string} [partner] Who answers beside the run.
 * @property {Record<string, string>} inputs What its fields hold.
 * @property {Record<string, Turn[]>} turns A conversation for each partner.
 */

/** @param {string} key Of the run. */
export function savedChat(key) {
  const store = `shardtune.chat ${key}`;
  /** @type {SavedChat} */
  const state = JSON.parse(sessionStorage.getItem(store) ?? "null") ?? { inputs: {}, turns: {} };
  function save() {
    try {
      sessionStorage.setItem(store, JSON.stringify(state));
    } catch {
      // The storage is full. An older state would come back as if it were the whole chat.
      sessionStorage.removeItem(store);
    }
  }
  addEventListener("pagehide", save);
  return { state, save };
}
