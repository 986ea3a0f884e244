// The form of a draft. Each change is checked, and then planned, and only what passes both is started.
import { ApiError, ask, get, messageOf, send } from "../../lib/api.js";
import { fill, h, ifChanged, setText } from "../../lib/dom.js";
import { firstSettingsOf, requestOf, saveDraft } from "../../lib/draft.js";
import { counted, sentence } from "../../lib/format.js";
import { debounced, oneAtATime } from "../../lib/pacing.js";
import { go, href } from "../../lib/router.js";
import { taskOf, withMethod, withModel } from "../../lib/tasks.js";
import { card, codeBlock } from "../../ui/blocks.js";
import { button } from "../../ui/controls.js";
import { confirmAction } from "../../ui/dialog.js";
import { errorSlot, toast } from "../../ui/feedback.js";
import { isActive } from "../../ui/run-status.js";
import { columnsOf, suitedToData } from "./change-of-data.js";
import { formCards } from "./fields.js";
import { hubTokenButton } from "./hub-token.js";
import { pickModel } from "./model-picker.js";
import { planner } from "./planner.js";

/** @import { Draft } from "../../lib/draft.js" */
/** @import { Check, Key, Run } from "../../lib/types.js" */
/** @import { Suggestion } from "../../ui/menu.js" */

/** @typedef {Record<string, string>} Errors By the name of a field, or by "" if they have none. */

/** @type {(error: unknown) => Errors} */
const errorsOf = (error) => ({ [(error instanceof ApiError && error.param) || ""]: messageOf(error) });

/**
 * @param {Draft} draft
 * @param {AbortSignal} signal
 * @returns {Promise<Check>}
 */
async function check(draft, signal) {
  const notCounts = /** @type {const} */ (["nproc", "replicas"]).filter(
    (name) => !/^\s*([1-9]\d*)?\s*$/.test(draft[name]),
  );
  if (notCounts.length > 0)
    return { errors: Object.fromEntries(notCounts.map((name) => [name, "give a whole number, at least 1"])) };
  if (taskOf(draft).id === "distil" && !firstSettingsOf(draft)["objective.teacher"])
    return { errors: { "objective.teacher": "name the model to learn from" } };
  return ask("/api/check", requestOf(draft), signal);
}

/**
 * The planner goes by the memory that is free now, and a run ahead in the queue will give its own back.
 * @param {AbortSignal} signal
 * @returns {Promise<boolean | null>} Null if no run is ahead.
 */
async function wantsToQueueAnyway(signal) {
  /** @type {{runs: Run[]}} */
  const { runs } = await get("/api/runs", signal);
  if (!runs.some(isActive)) return null;
  const body = [h("p", "", "It does not fit beside the run that is under way. It may once that one has ended.")];
  return confirmAction({ title: "Queue it anyway?", body, verb: "Queue it", action: async () => {} });
}

/**
 * @param {Draft} draft
 * @param {Key[]} keys
 * @param {Record<string, Suggestion[]>} suggestions
 * @param {AbortSignal} signal
 */
export function editor(draft, keys, suggestions, signal) {
  let hasTriedToStart = false;
  let lastData = firstSettingsOf(draft)["data.train"];
  /** @type {Errors} */
  let checkErrors = {};
  /** @type {unknown} */
  let planError = null;
  const form = formCards(draft, keys, suggestions, {
    onEdit(name) {
      changed();
      if (name === "data.train") followData();
    },
    onChoice: adopt,
    onBrowse: () =>
      pickModel(draft, plan.shown(), (model, method) => adopt(withMethod(withModel(draft, model), method)), signal),
  });
  const plan = planner(signal, (error) => {
    planError = error;
    showErrors();
  });
  const otherErrors = errorSlot();
  const start = button("Start training", submit, "primary large");
  const tokenButton = hubTokenButton("Enter a Hub token", plan.retry);
  const command = h("div");

  const showCommand = ifChanged((/** @type {string} */ text) =>
    fill(command, text ? codeBlock("the command", text) : h("p", "help", "It appears once the settings are complete.")),
  );

  /** Nobody is told off for a field that they have not reached yet. */
  const isUnreached = (/** @type {string} */ name) =>
    !hasTriedToStart && keys.some((key) => key.name === name && !key.default) && !draft.values[name]?.length;

  function showErrors() {
    const planErrors = planError ? errorsOf(planError) : {};
    const errors = { ...planErrors, ...checkErrors };
    const wantsToken = planError instanceof ApiError && Boolean(planError.code?.startsWith("hub_token"));
    for (const field of form.fields) {
      const { name } = field.key;
      const message = name in errors && !isUnreached(name) ? sentence(errors[name].replace(`${name}: `, "")) : "";
      field.showError(message, wantsToken && name in planErrors && tokenButton);
      if (message) form.reveal(field);
    }
    const homeless = Object.keys(errors).filter((name) => !form.fields.some(({ key }) => key.name === name));
    if (homeless.length > 0) otherErrors.show(homeless.map((name) => errors[name]).join(" "));
    else otherErrors.clear();
    return errors;
  }

  /** @param {Check} checked */
  function take({ errors, runs = [] }) {
    checkErrors = errors;
    showErrors();
    showCommand(runs.map((run) => run.command).join("\n\n"));
    setText(start, runs.length > 1 ? `Start ${runs.length} runs` : "Start training");
    // The planner needs no data, so it can answer before any is chosen.
    const lacksOnlyData = Object.keys(errors).join() === "data.train" && !draft.values["data.train"]?.length;
    plan.update(lacksOnlyData ? [{ name: "", settings: firstSettingsOf(draft) }] : runs, requestOf(draft));
  }

  const review = oneAtATime(async (isStale) => {
    const checked = await check(draft, signal);
    if (!isStale()) take(checked);
  }, otherErrors.show);
  const reviewSoon = debounced(review);

  const followData = oneAtATime(async (isStale) => {
    const data = firstSettingsOf(draft)["data.train"];
    if (!data || data === lastData) return;
    const isHere = suggestions["data.train"].some(({ value }) => value === data);
    const columns = isHere ? await columnsOf(data, signal) : [];
    if (isStale()) return;
    const suited = suitedToData(draft, columns, !lastData);
    const [before, after] = [firstSettingsOf(draft), firstSettingsOf(suited)];
    const reset = keys.filter(({ name }) => name in before && before[name] !== after[name]).map(({ label }) => label);
    lastData = data;
    adopt(suited);
    if (reset.length > 0) toast(`These were for the earlier data, and have been reset: ${reset.join(", ")}.`, "info");
  }, otherErrors.show);

  function changed() {
    saveDraft(draft);
    form.refresh();
    reviewSoon();
  }

  /** @param {Draft} chosen */
  function adopt({ values }) {
    form.replace(values);
    changed();
  }

  /** Gives whether there is any error, and leads to the first. */
  function isRefused() {
    const errors = showErrors();
    form.fields.find(({ key }) => key.name in errors)?.focus();
    return Object.keys(errors).length > 0;
  }

  async function mayStart() {
    await followData();
    take(await check(draft, signal));
    const fits = await plan.allFit();
    if (signal.aborted || isRefused()) return false;
    const wish = fits || (await wantsToQueueAnyway(signal));
    if (wish === null) otherErrors.show("It does not fit, so it was not started. Memory says what would fit.");
    return wish;
  }

  async function submit() {
    hasTriedToStart = true;
    try {
      if (!(await mayStart())) return;
      /** @type {{runs: Run[]}} */
      const { runs } = await send("POST", "/api/runs", requestOf(draft));
      saveDraft({ ...draft, name: "" });
      if (runs.length > 1) toast(`Queued ${counted(runs.length, "run")}.`);
      go(href(runs.length > 1 ? "runs" : `runs/${runs[0].id}`));
    } catch (error) {
      checkErrors = errorsOf(error);
      isRefused();
    }
  }

  showCommand("");
  review();
  const cards = h("div", "stack", form.cards, card("The same from a terminal", command));
  const launch = h("div", "launch", otherErrors.element, plan.brief, start);
  return h("div", "new-run", cards, h("div", "stack aside", plan.cards, launch));
}
