// How the choices on the Data page meet the draft: they start from it, and change no more of it than they must.
import { firstSettingsOf, loadDraft, valuesOf, withData } from "../../lib/draft.js";
import {
  CHAIN_KEYS,
  columnsNamedIn,
  findColumn,
  guessMapping,
  MAPPING_KEYS,
  mappingIn,
  missingRoles,
  settingsOf,
  suits,
} from "../../lib/mapping.js";
import { isColumnKey } from "../../lib/mix.js";
import { belongsToTask, presetOf, withPreset } from "../../lib/tasks.js";

/** @import { Draft } from "../../lib/draft.js" */
/** @import { Mapping } from "../../lib/mapping.js" */
/** @import { Settings } from "../../lib/types.js" */

/** @param {string} path */
const isSample = (path) => /^data\/sample-[a-z]+(-\d+)?\.csv$/.test(path);

/**
 * The draft's settings if it trains on this file, and otherwise none.
 * @param {string} path
 * @returns {Settings}
 */
export function draftSettingsFor(path) {
  const settings = firstSettingsOf(loadDraft());
  return settings["data.train"] === path ? settings : {};
}

/**
 * A setting that stays as it is keeps the other values of its grid.
 * @param {Draft} draft
 * @param {Settings} settings An empty one stands for the default.
 * @returns {Draft}
 */
export function changed(draft, settings) {
  const first = firstSettingsOf(draft);
  const changes = Object.entries(settings).filter(([key, now]) => now !== (first[key] ?? ""));
  return { ...draft, values: { ...draft.values, ...valuesOf(Object.fromEntries(changes)) } };
}

/**
 * @param {string} path
 * @param {string[]} columns
 * @param {Settings} opening How the file was opened.
 */
export function choicesFor(path, columns, opening) {
  const store = `shardtune.mapping ${JSON.stringify([path, columns])}`;
  const first = firstSettingsOf(loadDraft());
  const isDrafted = first["data.train"] === path;
  /** @type {Mapping | null} */
  const earlier = isDrafted ? null : JSON.parse(sessionStorage.getItem(store) ?? "null");
  const named = columnsNamedIn(first);
  // A file with the draft's columns is taken for another copy of its data, unless that was only a sample.
  const hasItsColumns =
    !isSample(first["data.train"] ?? "") && named.length > 0 && named.every((name) => findColumn(columns, name));
  // The draft may say more than the form can show, so it stands until the form is changed.
  let followsDraft = isDrafted ? named.length > 0 || "data.format" in first : !earlier && hasItsColumns;
  const mapping = isDrafted || followsDraft ? mappingIn(first, columns) : (earlier ?? guessMapping(columns));
  const firstKind = mapping.kind;

  function remapped() {
    followsDraft = false;
    sessionStorage.setItem(store, JSON.stringify(mapping));
  }

  /** Why there can be no samples yet, or else nothing. */
  function obstacle() {
    if (followsDraft) return "";
    const missing = missingRoles(mapping).map(({ label }) => `a column for “${label}”`);
    return missing.length > 0 ? `Choose ${missing.join(" and ")} to see the samples.` : "";
  }

  /**
   * @param {Settings} fields An empty one stands for the default.
   * @returns {Draft}
   */
  function draftWith(fields) {
    const old = loadDraft();
    const draft = isDrafted ? old : withData(old, { "data.train": path });
    const objective = first["objective.name"];
    const keepsObjective = followsDraft || suits(objective, mapping);
    /** @param {string} key */
    function isKept(key) {
      if (MAPPING_KEYS.includes(key))
        return followsDraft || (CHAIN_KEYS.includes(key) && findColumn(columns, first[key] ?? ""));
      if (isColumnKey(key)) return isDrafted || followsDraft;
      if (isDrafted) return keepsObjective || (!objective && mapping.kind === firstKind);
      return keepsObjective && key.startsWith("objective.");
    }
    const isAtStake = (/** @type {string} */ key) => isColumnKey(key) || belongsToTask(key);
    const values = [
      ...Object.entries(draft.values).filter(([key]) => !isAtStake(key)),
      ...Object.entries(old.values).filter(([key]) => isAtStake(key) && isKept(key)),
    ];
    const given = { ...opening, ...fields, ...(!followsDraft && settingsOf(mapping)) };
    if (keepsObjective) delete given["objective.name"];
    return withPreset(changed({ ...draft, values: Object.fromEntries(values) }, given), presetOf(old));
  }
  return { mapping, remapped, obstacle, draftWith };
}
