// A plan's estimate of the time, in words that are no more exact than it is.
import { h } from "../../lib/dom.js";
import { counted, sentence } from "../../lib/format.js";

/** @import { Plan } from "../../lib/types.js" */

/** @param {number} seconds */
function roughly(seconds) {
  const [minutes, hours] = [seconds / 60, seconds / 3600];
  if (minutes < 55) return counted(minutes < 15 ? Math.round(minutes) : 5 * Math.round(minutes / 5), "minute");
  if (hours < 1.25) return "1 hour";
  if (hours < 1.75) return "1½ hours";
  return hours < 47 ? counted(Math.round(hours), "hour") : counted(Math.round(hours / 24), "day");
}

/**
 * As in "about 3 minutes". Empty if it is not known.
 * @param {Pick<Plan, "seconds" | "at_most">} plan
 */
export function timeOf({ seconds, at_most: isLimit }) {
  if (typeof seconds !== "number") return "";
  return seconds < 45 ? "under a minute" : `${isLimit ? "up to" : "about"} ${roughly(seconds)}`;
}

/** @param {Plan | null} plan */
export function timeView(plan) {
  if (!plan) return h("p", "muted", "This shows how long the run will take on this machine.");
  const time = timeOf(plan);
  const steps = typeof plan.steps === "number" ? counted(plan.steps, "step") : "";
  if (!time) {
    const reason = steps ? sentence(plan.unknown_time ?? "the time is not known") : "It is known once the data is.";
    return h("p", "muted", steps && `${steps}. `, reason);
  }
  return h(
    "div",
    "",
    h("p", "peak", h("strong", "", time.charAt(0).toUpperCase() + time.slice(1))),
    h("p", "muted", `${steps} on this machine, not counting any download.`),
  );
}
