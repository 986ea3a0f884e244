// Pages through what a run has written for some of its steps, and offers it as CSV.
import { get, runUrl } from "../../lib/api.js";
import { fill, h, ifChanged } from "../../lib/dom.js";
import { pager } from "../../ui/blocks.js";
import { downloadLink, optionsOf } from "../../ui/controls.js";

/** @import { TabMaker } from "./page.js" */

/**
 * @param {Parameters<TabMaker>[0]} context
 * @param {object} options
 * @param {"predictions" | "completions"} options.what
 * @param {string} options.items What a page has `size` of.
 * @param {number} options.size
 * @param {(step: number) => string} options.describe
 */
export function stepBrowser({ id, signal, refresh }, { what, items, size, describe }) {
  let offset = 0;
  const turnTo = (/** @type {number} */ to) => {
    offset = to;
    return refresh();
  };
  const step = h("select", { "aria-label": "Step", onchange: () => turnTo(0) });
  const pages = pager(items, size, turnTo);
  const csv = downloadLink("", "CSV");
  const showSteps = ifChanged((/** @type {number[]} */ steps) => {
    const options = steps.toReversed().map((at) => /** @type {[string, string]} */ ([String(at), describe(at)]));
    fill(step, optionsOf([["", "The newest"], ...options], step.value));
  });

  /** Gives the page that is chosen. */
  async function load() {
    const [from, chosen] = [offset, step.value && `step=${step.value}`];
    const query = [`offset=${from}`, `limit=${size}`, chosen].filter(Boolean).join("&");
    const answer = await get(runUrl(id, `/${what}?${query}`), signal);
    showSteps(answer.steps);
    pages.update(from, answer.total);
    csv.href = runUrl(id, `/download/${what}.csv${chosen && `?${chosen}`}`);
    return answer;
  }
  return { element: h("div", "row spread", h("div", "row", step, csv), pages.element), load };
}
