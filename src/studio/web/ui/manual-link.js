import { h } from "../lib/dom.js";
import { href } from "../lib/router.js";

/**
 * @param {string} page A file of docs/ without its ending, as in "adapters".
 * @param {string} anchor A heading's, as GitHub spells it. Empty for the top of the page.
 */
export const manualAddress = (page, anchor) => href(`manual/${page}`, anchor ? { at: anchor } : undefined);

/**
 * Opens in another tab, so that the reader keeps their place.
 * @param {string} page
 * @param {string} anchor
 * @param {string} text
 */
export function manualLink(page, anchor, text) {
  return h("a", { class: "manual-link", href: manualAddress(page, anchor), target: "manual" }, text);
}
