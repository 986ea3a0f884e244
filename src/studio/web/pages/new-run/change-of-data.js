// What becomes of the draft when the form's field is given other data.
import { isAbort, readTable } from "../../lib/api.js";
import { FIRST_SETTINGS, firstSettingsOf, withData } from "../../lib/draft.js";
import { columnsNamedIn, findColumn, guessMapping, kindOf, mappingIn, missingRoles, suits } from "../../lib/mapping.js";
import { edited, objectiveOf, presetOf, withPreset } from "../../lib/tasks.js";

/** @import { Draft } from "../../lib/draft.js" */

/** Even a file with the same columns is opened in its own way. */
const OPENING_KEY = /^data\.(subset|split|validation_split|sheet|encoding|delimiter)$/;

/**
 * None if it cannot be read. The planner reads it too, and tells why.
 * @param {string} file
 * @param {AbortSignal} signal
 */
export async function columnsOf(file, signal) {
  try {
    return (await readTable({ "data.train": file }, signal)).columns;
  } catch (error) {
    if (isAbort(error)) throw error;
    return [];
  }
}

/**
 * @param {Draft} draft
 * @param {string[]} columns
 */
function canTrainOn(draft, columns) {
  const settings = firstSettingsOf(draft);
  const mapping = mappingIn(settings, columns);
  const hasColumns = columnsNamedIn(settings).every((name) => findColumn(columns, name));
  return hasColumns && missingRoles(mapping).length === 0 && suits(objectiveOf(draft), mapping);
}

/**
 * The objective that such columns call for, or empty for the usual one.
 * @param {string[]} columns
 */
function objectiveFor(columns) {
  const mapping = guessMapping(columns);
  return mapping.kind === "preference" ? "dpo" : (kindOf(mapping).settings["objective.name"] ?? "");
}

/**
 * The columns and the task stay if the new data has what they need, as when an imported recipe gets a local copy.
 * @param {Draft} draft With the new `data.train`.
 * @param {string[]} columns The new data's, or none if they are not known.
 * @param {boolean} isFirst There was no data before, so what is set was meant for this.
 */
export function suitedToData(draft, columns, isFirst) {
  const { "objective.name": chosen, "data.validation": held, "data.validation_split": split } = firstSettingsOf(draft);
  const guessed = { "objective.name": objectiveFor(columns) };
  if (isFirst) {
    const staysAsItIs = chosen || canTrainOn(draft, columns);
    return staysAsItIs
      ? draft
      : withPreset(
          edited(draft, () => false, guessed),
          presetOf(draft),
        );
  }
  if (canTrainOn(draft, columns)) {
    const heldOut = split && !held ? { "data.validation": FIRST_SETTINGS["data.validation"] } : undefined;
    return edited(draft, (key) => OPENING_KEY.test(key), { ...heldOut });
  }
  const cleared = withData(draft, guessed);
  return { ...cleared, values: { ...cleared.values, "data.train": draft.values["data.train"] } };
}
