// Notices, toasts, progress bars and empty states.
import { isAbort, messageOf } from "../lib/api.js";
import { byId, fill, h, ifChanged, set } from "../lib/dom.js";
import { sentence } from "../lib/format.js";
import { icon } from "./icon.js";

/** @import { Child } from "../lib/dom.js" */
/** @typedef {"info" | "good" | "warning" | "bad"} Tone */

/**
 * @param {Tone} tone
 * @param {(Child | Child[])[]} children
 */
export function notice(tone, ...children) {
  const picture = icon(tone === "info" ? "info" : tone === "good" ? "check" : "alert");
  return h("div", `notice ${tone}`, picture, h("div", "", ...children));
}

/** A place that shows an error, until it is cleared. */
export function errorSlot() {
  const element = h("div", { class: "slot", role: "alert" });
  const render = ifChanged((/** @type {string} */ text) => fill(element, text && notice("bad", sentence(text))));
  return { element, show: (/** @type {unknown} */ error) => render(messageOf(error)), clear: () => render("") };
}

/**
 * @param {string} text
 * @param {Tone} tone
 */
export function toast(text, tone = "good") {
  const element = notice(tone, text);
  element.addEventListener("click", () => element.remove());
  byId("toasts").append(element);
  setTimeout(() => element.remove(), tone === "bad" ? 12000 : 4000);
}

/** @param {unknown} error */
export function toastError(error) {
  if (!isAbort(error)) toast(sentence(messageOf(error)), "bad");
}

/** @param {string} label */
export function progressBar(label) {
  const done = h("div");
  const element = h("div", { class: "progress", role: "progressbar", "aria-label": label }, done);
  /** @param {number | null} fraction Null if it is not known. */
  function update(fraction) {
    set(element, { "aria-valuenow": fraction === null ? null : Math.round(100 * fraction) });
    done.style.width = fraction === null ? "" : `${100 * fraction}%`;
  }
  return { element, update };
}

/**
 * @param {string} title
 * @param {Child | Child[]} text
 * @param {Child[]} actions
 */
export function emptyState(title, text, ...actions) {
  return h("div", "empty", h("h2", "", title), h("p", "", text), actions.length > 0 && h("div", "row", actions));
}

/** @param {string} text */
export const loading = (text) => h("p", { class: "loading", role: "status" }, h("span", "spinner"), text);
