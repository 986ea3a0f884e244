// `data.train` as a list of sources, each with a weight and keys of its own: [{path: a.csv, weight: 2}, …].
import { lastPart } from "./format.js";
import { itemsIn, listText } from "./lists.js";
import { MAPPING_KEYS } from "./mapping.js";

/** @import { Settings } from "./types.js" */

/** @typedef {{path: string, weight: string, settings: Settings}} MixSource */

const READING_KEYS =
  /^data\.(line_breaks|prompt_separator|empty_cells|rejected_prompt|system_prompt|chains|skip_parent|random_parent|rename|replace|train_on|message_weights|tools|skip_empty)$/;
const OPENING_KEYS = ["data.sheet", "data.encoding", "data.delimiter", "data.subset", "data.split"];
const LIST_KEYS = ["data.prompt", "data.label", "data.rename", "data.replace"];

/**
 * Whether it says what becomes of the columns, and so suits any file that has them.
 * @param {string} key
 */
export const isColumnKey = (key) => MAPPING_KEYS.includes(key) || READING_KEYS.test(key);

/**
 * Whether it says how one source is read, and so goes with that source into a mix.
 * @param {string} key
 */
export const isSourceKey = (key) => isColumnKey(key) || OPENING_KEYS.includes(key);

/** @param {string} value */
export const isMix = (value) => /^(\[.*\]|\{.*\})$/s.test(value);

/** @param {string} text */
const yaml = (text) => (/^[\w][\w./-]*$/.test(text) && !/^null$/i.test(text) ? text : JSON.stringify(text));

/** @param {MixSource[]} sources */
export function mixText(sources) {
  const entries = sources.map(({ path, weight, settings }) => {
    const keys = Object.entries(settings)
      .filter(([, value]) => value)
      .map(([key, value]) => {
        const isList = LIST_KEYS.includes(key) && /^\[.*\]$/s.test(value);
        return `${key.slice("data.".length)}: ${isList ? `[${itemsIn(value).map(yaml).join(", ")}]` : yaml(value)}`;
      });
    return `{${[`path: ${yaml(path)}`, ...(Number(weight) === 1 ? [] : [`weight: ${yaml(weight)}`]), ...keys].join(", ")}}`;
  });
  return `[${entries.join(", ")}]`;
}

/**
 * @param {{path: string, weight: number, keys: Record<string, string | string[]>}} entry As the API gives it.
 * @returns {MixSource}
 */
export function sourceOf({ path, weight, keys }) {
  const settings = Object.entries(keys).map(([key, value]) => [
    `data.${key}`,
    Array.isArray(value) ? listText(value) : value,
  ]);
  return { path, weight: String(weight), settings: Object.fromEntries(settings) };
}

/**
 * A short name for any value of `data.train`.
 * @param {string} value
 */
export function dataName(value) {
  if (!isMix(value)) return lastPart(value);
  const named = [...value.matchAll(/\bpath"?: *(?:"([^"]*)"|'([^']*)'|([^,}]*))/g)].map((found) =>
    found.slice(1).join(""),
  );
  return `Mix of ${new Intl.ListFormat("en-GB").format((named.length > 0 ? named : itemsIn(value)).map(lastPart))}`;
}
