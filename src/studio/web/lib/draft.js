// The run that is being set up. It lasts as long as the tab, so that Data and New run can both work on it.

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
