// How the choices on the Data page meet the draft: they start from it, and change no more of it than they must.
import { firstSettingsOf, loadDraft, valuesOf } from "../../lib/draft.js";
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

/** @import { Draft } from "../../lib/draft.js" */
/** @import { Mapping } from "../../lib/mapping.js" */
/** @import { Settings } from "../../lib/types.js" */

const FILE_KEYS = ["data.delimiter", "data.split", "data.subset"];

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
 * Those that shape the samples of the whole file.
 * @param {Draft} draft
 */
export function samplingSettings(draft) {
  const shaping = /^(model$|revision$|objective\.|data\.(?!validation))/;
  return Object.fromEntries(Object.entries(firstSettingsOf(draft)).filter(([key]) => shaping.test(key)));
}

/**
 * Those that go with the objective. Another one would refuse a reward or a teacher.
 * @param {Settings} settings
 */
function keysOfObjective(settings) {
  if (!["grpo", "distill"].includes(settings["objective.name"])) return ["objective.name"];
  return Object.keys(settings).filter((key) => key.startsWith("objective."));
}

/**
 * @param {string} path
 * @param {string[]} columns
 */
export function choicesFor(path, columns) {
  const store = `shardtune.mapping ${JSON.stringify([path, columns])}`;
  const first = firstSettingsOf(loadDraft());
  const isDrafted = first["data.train"] === path;
  /** @type {Mapping | null} */
  const earlier = isDrafted ? null : JSON.parse(sessionStorage.getItem(store) ?? "null");
  const named = columnsNamedIn(first);
  const hasItsColumns = named.length > 0 && named.every((name) => findColumn(columns, name));
  // The draft may say more than the form can show, so it stands until the form is changed.
  let followsDraft = isDrafted ? named.length > 0 || "data.format" in first : !earlier && hasItsColumns;
  const mapping = isDrafted || followsDraft ? mappingIn(first, columns) : (earlier ?? guessMapping(columns));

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
    const draft = loadDraft();
    const changes = Object.entries({ ...fields, "data.train": path }).filter(
      ([key, now]) => now !== (first[key] ?? ""),
    );
    const isPresent = (/** @type {string} */ key) => CHAIN_KEYS.includes(key) && findColumn(columns, first[key] ?? "");
    const keepsObjective = followsDraft || suits(first["objective.name"], mapping);
    const outdated = [
      ...(isDrafted ? [] : FILE_KEYS),
      ...(followsDraft ? [] : MAPPING_KEYS.filter((key) => !isPresent(key))),
      ...(keepsObjective ? [] : keysOfObjective(first)),
    ];
    for (const key of outdated) delete draft.values[key];
    const given = { ...Object.fromEntries(changes), ...(!followsDraft && settingsOf(mapping)) };
    if (keepsObjective) delete given["objective.name"];
    return { ...draft, values: { ...draft.values, ...valuesOf(given) } };
  }
  return { mapping, first, remapped, obstacle, draftWith };
}
