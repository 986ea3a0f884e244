import { h } from "../lib/dom.js";

/** @import { Key } from "../lib/types.js" */

/**
 * A setting in a table: its label in the form, and then its key.
 * @param {string} name
 * @param {Key[]} keys
 */
export function settingName(name, keys) {
  const label = keys.find((key) => key.name === name)?.label;
  return h("span", "setting-name", label && `${label} `, h("code", "", name));
}
