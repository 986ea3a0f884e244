// The form of a draft. Each change is checked, and then planned.
import { ApiError, ask, messageOf, readTable, send } from "../../lib/api.js";
import { fill, h, ifChanged, setText } from "../../lib/dom.js";
import { firstSettingsOf, requestOf, saveDraft } from "../../lib/draft.js";
import { counted, lastPart, sentence } from "../../lib/format.js";
import { columnsNamedIn, findColumn, MAPPING_KEYS } from "../../lib/mapping.js";
import { debounced, oneAtATime } from "../../lib/pacing.js";
import { go, href } from "../../lib/router.js";
import { card, codeBlock } from "../../ui/blocks.js";
import { button } from "../../ui/controls.js";
import { errorSlot, toast } from "../../ui/feedback.js";
import { planner } from "./planner.js";
import { moreSettings } from "./sections.js";
import { settingField } from "./setting-field.js";

/** @import { Draft } from "../../lib/draft.js" */
/** @import { Check, Key, Run } from "../../lib/types.js" */
/** @import { Suggestion } from "../../ui/menu.js" */

/** The parts of a request that are not recipe keys, described as if they were. */
const LAUNCH_KEYS = [
  { name: "nproc", label: "Ranks", help: "Processes that share one copy of the model. On GPUs, one for each." },
  {
    name: "replicas",
    label: "Replicas",
    help: "Copies that train together. With two or more, the run survives a failure.",
  },
  {
    name: "name",
    label: "Name",
    help: "Left empty, it is made from the model and the data.",
    type: "name",
    default: "",
  },
].map((key) => ({ section: "", type: "integer", default: "1", accepts: "", choices: [], ...key }));

/**
 * @param {Draft} draft
 * @param {Key[]} keys
 * @param {Record<string, Suggestion[]>} suggestions
 * @param {AbortSignal} signal
 */
export function editor(draft, keys, suggestions, signal) {
  let hasTriedToStart = false;
  const dataLink = h("a");
  const stepsNote = h("strong");
  const extras = new Map([
    ["data.train", dataLink],
    ["train.epochs", stepsNote],
  ]);
  const recipeFields = keys.map((key) =>
    settingField(key, {
      values: draft.values[key.name] ?? [],
      suggestions: suggestions[key.name],
      extra: extras.get(key.name),
      onChange(values) {
        draft.values[key.name] = values;
        changed();
        if (key.name === "data.train") dropAbsentColumns();
      },
    }),
  );
  const launchFields = LAUNCH_KEYS.map((key) => {
    const name = /** @type {"name" | "nproc" | "replicas"} */ (key.name);
    /** @param {string[]} values */
    function onChange([value = ""]) {
      draft[name] = value;
      changed();
    }
    return settingField(key, { values: [draft[name]], isSingle: true, onChange });
  });
  const fields = [...recipeFields, ...launchFields];
  const common = recipeFields
    .filter(({ key }) => key.common)
    .sort((a, b) => Number(a.key.common) - Number(b.key.common));
  const more = moreSettings(recipeFields.filter(({ key }) => !key.common));
  const plan = planner(signal);
  const otherErrors = errorSlot();
  const start = button("Start training", submit, "primary large");
  const command = h("div");

  const showCommand = ifChanged((/** @type {string} */ text) =>
    fill(command, text ? codeBlock("the command", text) : h("p", "help", "It appears once the settings are complete.")),
  );

  /** Nobody is told off for a field that they have not reached yet. */
  const isUnreached = (/** @type {string} */ name) =>
    !hasTriedToStart && keys.some((key) => key.name === name && !key.default) && !draft.values[name]?.length;

  /** @param {Record<string, string>} errors */
  function showErrors(errors) {
    for (const field of fields) {
      const { name } = field.key;
      const message = name in errors && !isUnreached(name) ? sentence(errors[name].replace(`${name}: `, "")) : "";
      field.showError(message);
      if (message) more.reveal(field);
    }
    const homeless = Object.keys(errors).filter((name) => !fields.some(({ key }) => key.name === name));
    if (homeless.length > 0) otherErrors.show(homeless.map((name) => errors[name]).join(" "));
    else otherErrors.clear();
  }

  /** @returns {Promise<Check>} */
  async function check() {
    const notCounts = /** @type {const} */ (["nproc", "replicas"]).filter(
      (name) => !/^\s*([1-9]\d*)?\s*$/.test(draft[name]),
    );
    if (notCounts.length === 0) return ask("/api/check", requestOf(draft), signal);
    return { errors: Object.fromEntries(notCounts.map((name) => [name, "give a whole number, at least 1"])) };
  }

  const review = oneAtATime(async (isStale) => {
    const { errors, runs = [] } = await check();
    if (isStale()) return;
    showErrors(errors);
    showCommand(runs.map((run) => run.command).join("\n\n"));
    setText(start, runs.length > 1 ? `Start ${runs.length} runs` : "Start training");
    const request = requestOf(draft);
    const faults = Object.keys(errors);
    // The planner needs no data, so it can answer before any is chosen.
    const lacksOnlyData = faults.join() === "data.train" && !draft.values["data.train"]?.length;
    const early = { name: "", settings: firstSettingsOf(draft) };
    plan.update(lacksOnlyData ? [early] : runs, request);
  }, otherErrors.show);
  const reviewSoon = debounced(review);

  function linkToData() {
    const file = draft.values["data.train"]?.[0] ?? "";
    const isKnown = suggestions["data.train"].some(({ value }) => value === file);
    dataLink.href = href("data", isKnown ? { file } : undefined);
    setText(dataLink, isKnown ? "See its columns and samples" : "Upload a file");
  }

  /** The columns of the last file stay if the new one has them too, as when an imported recipe gets a local copy. */
  const dropAbsentColumns = oneAtATime(
    async (isStale) => {
      const settings = firstSettingsOf(draft);
      const named = columnsNamedIn(settings);
      const file = settings["data.train"];
      if (named.length === 0 || !suggestions["data.train"].some(({ value }) => value === file)) return;
      const { columns } = await readTable(settings, signal);
      const absent = named.find((name) => !findColumn(columns, name));
      if (!absent || isStale()) return;
      for (const field of recipeFields) if (MAPPING_KEYS.includes(field.key.name)) field.reset();
      toast(`${lastPart(file)} has no column “${absent}”, so the columns were cleared.`);
    },
    () => {}, // The planner reads the file too, and tells what is wrong with it.
  );

  function showHints() {
    linkToData();
    const steps = draft.values["train.steps"]?.join(" or ");
    setText(stepsNote, steps ? `No effect now: train.steps is ${steps}, under More settings.` : "");
  }

  function changed() {
    saveDraft(draft);
    more.countChanges();
    showHints();
    reviewSoon();
  }

  /** @param {Record<string, string>} errors */
  function refuse(errors) {
    showErrors(errors);
    fields.find(({ key }) => key.name in errors)?.focus();
  }

  async function submit() {
    hasTriedToStart = true;
    try {
      const { errors } = await check();
      if (Object.keys(errors).length > 0) return refuse(errors);
      /** @type {{runs: Run[]}} */
      const { runs } = await send("POST", "/api/runs", requestOf(draft));
      saveDraft({ ...draft, name: "" });
      if (runs.length > 1) toast(`Queued ${counted(runs.length, "run")}.`);
      go(href(runs.length > 1 ? "runs" : `runs/${runs[0].id}`));
    } catch (error) {
      refuse({ [(error instanceof ApiError && error.param) || ""]: messageOf(error) });
    }
  }

  showHints();
  showCommand("");
  review();
  const gridHint = h("span", "help", "Press + to try several values: each combination becomes a run.");
  const form = h(
    "div",
    "stack",
    card(["Essentials", gridHint], h("div", "fields", ...common.map(({ element }) => element))),
    card("Processes and name", h("div", "fields narrow", ...launchFields.map(({ element }) => element))),
    more.element,
    card("The same from a terminal", command),
  );
  const launch = h("div", "launch", otherErrors.element, plan.brief, start);
  return h("div", "new-run", form, h("div", "stack aside", plan.element, launch));
}
