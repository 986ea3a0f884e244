// A run's state, in words and colour.
import { worded } from "../lib/advice.js";
import { h, set, setText } from "../lib/dom.js";
import { heading, lastPart } from "../lib/format.js";
import { dataName } from "../lib/mix.js";

/** @import { Run, RunDetails } from "../lib/types.js" */

const OBJECTIVES = new Map([
  ...["DPO", "IPO", "CPO", "SimPO", "ORPO", "KTO", "GRPO"].map(
    (name) => /** @type {const} */ ([name.toLowerCase(), name]),
  ),
  ["distill", "Distillation"],
]);

/** Whether a process is at work on it. */
export const isActive = (/** @type {Run} */ run) => ["starting", "running", "stopping"].includes(run.status);

/** Whether it will change without anyone's doing. */
export const isUnderWay = (/** @type {Run} */ run) => isActive(run) || run.status === "queued";

/** @param {Run} run */
export const failureOf = (run) => worded({ message: run.error, code: run.error_code, cause: run.error_cause });

export const fractionDone = (/** @type {Run} */ run) => (run.steps ? (run.step ?? 0) / run.steps : 0);

/** Whether its reward says how it is doing. Its loss is then about 0 whatever it has learnt. */
export const isRewarded = (/** @type {Run} */ run) => run.objective === "grpo";

/** @param {RunDetails} run */
export function validates(run) {
  const settings = run.resolved ?? run.settings;
  return (settings["data.validation"] ?? "none") !== "none" || (settings["data.validation_split"] ?? "auto") !== "auto";
}

/** @param {Run} run */
export function scoresOf(run) {
  if (isRewarded(run)) return { name: "reward", training: run.reward, validation: run.validation_reward };
  return { name: "loss", training: run.loss, validation: run.validation_loss };
}

/** @param {Run} run */
export function summaryOf(run) {
  return [lastPart(run.model), OBJECTIVES.get(run.objective ?? ""), run.method, dataName(run.data ?? "")]
    .filter(Boolean)
    .join(" · ");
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
