// A run's state, in words and colour.
import { h, set, setText } from "../lib/dom.js";
import { heading, lastPart } from "../lib/format.js";

/** @import { Run } from "../lib/types.js" */

/** Whether a process is at work on it. */
export const isActive = (/** @type {Run} */ run) => ["starting", "running", "stopping"].includes(run.status);

/** Whether it will change without anyone's doing. */
export const isUnderWay = (/** @type {Run} */ run) => isActive(run) || run.status === "queued";

export const fractionDone = (/** @type {Run} */ run) => (run.steps ? (run.step ?? 0) / run.steps : 0);

/** @param {Run} run */
export function summaryOf(run) {
  return [lastPart(run.model), run.method, lastPart(run.data)].filter(Boolean).join(" · ");
}

export function statusBadge() {
  const element = h("span");
  /** @param {Run} run */
  function update({ status }) {
    set(element, { class: `badge ${status}` });
    setText(element, heading(status));
  }
  return { element, update };
}
