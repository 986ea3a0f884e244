// The run that is being set up. It lasts as long as the tab, so that Data and New run can both work on it.
import { belongsToTask, edited, presetOf, withPreset } from "./tasks.js";

/** @import { RunRequest, Settings } from "./types.js" */

/**
 * @typedef {object} Draft
 * @property {string} name
 * @property {Record<string, string[]>} values A key with several is a dimension of the grid.
 * @property {string} nproc
 * @property {string} replicas
 */

const STORE = "shardtune.draft";

/** @type {Settings} */
export const FIRST_SETTINGS = {
  model: "HuggingFaceTB/SmolLM2-135M-Instruct",
  "data.validation": "0.1",
  "lora.rank": "16",
};

/** @param {Settings} settings */
export function valuesOf(settings) {
  return Object.fromEntries(Object.entries(settings).map(([key, value]) => [key, [value]]));
}

/**
 * The settings of its first run.
 * @param {Draft} draft
 * @returns {Settings}
 */
export function firstSettingsOf({ values }) {
  return Object.fromEntries(Object.entries(values).flatMap(([key, [first]]) => (first ? [[key, first]] : [])));
}

/**
 * @param {Settings} settings
 * @returns {Draft}
 */
export function draftOf(settings) {
  return { name: "", values: valuesOf(settings), nproc: "1", replicas: "1" };
}

/** The keys of `data` that say how the model is prompted and fed, and so suit any data. */
const FOR_ANY_DATA =
  /^data\.(template|date|\w+_start|eos_after|prefix_space|max_length|keep|shuffle|drop_last|validation)$/;

/**
 * Other data, without what was set for the last: its columns, its task and that task's metrics. A new key of `data` is
 * among those unless it is listed above. The model, the method and the preset stay.
 * @param {Draft} draft
 * @param {Settings} settings With `data.train`.
 */
export function withData(draft, settings) {
  const isDropped = (/** @type {string} */ key) =>
    belongsToTask(key) || key === "checkpoint.resume" || (key.startsWith("data.") && !FOR_ANY_DATA.test(key));
  const { "data.validation": share, "data.validation_split": split } = firstSettingsOf(draft);
  /** @type {Settings} */
  const heldOut = {};
  if (settings["data.validation_split"]) heldOut["data.validation"] = "";
  else if (split || (share && share !== "none" && !Number(share)))
    heldOut["data.validation"] = FIRST_SETTINGS["data.validation"];
  const cleared = edited(draft, isDropped, { ...heldOut, ...settings });
  // The preset's numbers depend on the task, and `settings` have the last word.
  return edited(withPreset(cleared, presetOf(draft)), () => false, settings);
}

/**
 * A quick try of a sample data set, with the draft's model and method.
 * @param {Draft} draft
 * @param {Settings} settings The sample's.
 */
export function withSample(draft, settings) {
  const ofData = Object.entries(settings).filter(([key]) => /^(data|objective)\./.test(key));
  return withPreset(withData(draft, Object.fromEntries(ofData)), "quick");
}

/** @returns {Draft} */
export function loadDraft() {
  return JSON.parse(sessionStorage.getItem(STORE) ?? "null") ?? draftOf(FIRST_SETTINGS);
}

/** @param {Draft} draft */
export function saveDraft(draft) {
  sessionStorage.setItem(STORE, JSON.stringify(draft));
}

/**
 * An empty value stands for the key's default.
 * @param {Draft} draft
 * @returns {RunRequest}
 */
export function requestOf(draft) {
  const given = Object.entries(draft.values).map(([key, values]) => ({
    key,
    values: [...new Set(values.filter(Boolean))],
  }));
  const single = given.filter(({ values }) => values.length === 1);
  const several = given.filter(({ values }) => values.length > 1);
  return {
    name: draft.name.trim() || undefined,
    settings: Object.fromEntries(single.map(({ key, values }) => [key, values[0]])),
    grid: Object.fromEntries(several.map(({ key, values }) => [key, values])),
    nproc: Number(draft.nproc || 1),
    replicas: Number(draft.replicas || 1),
  };
}
