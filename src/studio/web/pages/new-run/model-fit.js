// The best method that this machine has room for with a model, judged from the model's config alone.
import { ask } from "../../lib/api.js";
import { firstSettingsOf, requestOf } from "../../lib/draft.js";
import { counted } from "../../lib/format.js";
import { METHODS, withMethod, withModel } from "../../lib/tasks.js";

/** @import { Draft } from "../../lib/draft.js" */
/** @import { Option } from "../../lib/tasks.js" */
/** @import { Plan, Settings } from "../../lib/types.js" */

/** @typedef {{settings: Settings, text: string}} Work How much there is to train on. */
/** @typedef {{method: Option, plan: Plan, parameters: number}} Fit */

/**
 * @param {Plan | null} plan The form's, for its present model.
 * @returns {Work}
 */
export function workOf(plan) {
  const { steps, batch, mean_tokens: tokens } = plan ?? {};
  /** @type {(...numbers: number[]) => Settings} */
  const settings = (...numbers) =>
    Object.fromEntries(["train.steps", "train.batch", "data.max_length"].map((key, i) => [key, String(numbers[i])]));
  if (!steps || !batch || !tokens) return { settings: settings(125, 8, 100), text: "1,000 short examples" };
  return { settings: settings(steps, batch, Math.max(2, Math.round(tokens))), text: `your ${counted(steps, "step")}` };
}

/**
 * Those that bear on memory and time, and need no data.
 * @param {Draft} draft
 */
function settingsThatMatter(draft) {
  const matters =
    /^(model$|device$|lora\.|parallel\.|optimizer\.name$|train\.(precision|recompute|exact)$|objective\.)/;
  const settings = Object.fromEntries(Object.entries(firstSettingsOf(draft)).filter(([key]) => matters.test(key)));
  if (settings["objective.name"] === "distill" && !settings["objective.teacher"]) delete settings["objective.name"];
  return settings;
}

/**
 * The first method that fits in memory, or else an adapter with the weights offloaded. Throws the reason if none does.
 * @param {Draft} draft
 * @param {string} model
 * @param {Work} work
 * @param {AbortSignal} signal
 * @returns {Promise<Fit>}
 */
export async function bestFit(draft, model, work, signal) {
  const { nproc, replicas } = requestOf(draft);
  /** @type {Fit[]} */
  const tried = [];
  for (const method of METHODS) {
    const settings = { ...settingsThatMatter(withMethod(withModel(draft, model), method.id)), ...work.settings };
    /** @type {Plan} */
    const plan = await ask("/api/models/plan", { settings, nproc, replicas }, signal);
    const fit = { method, plan, parameters: tried[0]?.parameters ?? plan.trained_parameters };
    if (plan.fits && plan.layout["parallel.offload"] === "none") return fit;
    tried.push(fit);
  }
  const offloaded = tried.slice(1).find(({ plan }) => plan.fits);
  if (offloaded) return offloaded;
  throw new Error(tried.at(-1)?.plan.obstacle);
}
