// The building blocks of pages.
import { fill, h, setText } from "../lib/dom.js";
import { whole } from "../lib/format.js";
import { copyButton, enable, iconButton } from "./controls.js";

/** @import { Child } from "../lib/dom.js" */

/**
 * @param {string} title
 * @param {string} subtitle
 * @param {(Child | Child[])[]} actions
 */
export function pageHeader(title, subtitle, ...actions) {
  const text = h("div", "", h("h1", "", title), h("p", "muted", subtitle));
  return h("header", "page-header", text, h("div", "row", ...actions));
}

/**
 * @param {string | [string, ...Child[]]} head A title, or a title and what stands beside it.
 * @param {(Child | Child[])[]} children
 */
export function card(head, ...children) {
  const [title, ...tools] = typeof head === "string" ? [head] : head;
  const header = h("header", "", h("h2", "", title), tools.length > 0 && h("div", "row", tools));
  return h("section", { class: "card", "aria-label": title }, header, ...children);
}

/**
 * A table that scrolls within itself, by keyboard too. It keeps the focus and its position when it is updated.
 * @param {string} label
 */
export function liveTable(label) {
  const element = h("div", { class: "table-frame", role: "region", "aria-label": label, tabindex: 0 });
  /**
   * @param {Child[]} headings
   * @param {(Child | Child[])[][]} rows
   */
  function update(headings, rows) {
    const head = headings.map((text) => h("th", { scope: "col" }, text));
    const body = rows.map((cells) => h("tr", "", ...cells.map((cell) => h("td", "", cell))));
    fill(element, h("table", "", h("thead", "", h("tr", "", head)), h("tbody", "", body)));
  }
  return { element, update };
}

/**
 * @param {string} label
 * @param {Child[]} headings
 * @param {(Child | Child[])[][]} rows
 */
export function table(label, headings, rows) {
  const { element, update } = liveTable(label);
  update(headings, rows);
  return element;
}

/**
 * @param {string} look The class: "stats" for large figures, or "facts" for small rows.
 * @param {[Child, Child][]} entries
 */
export function definitions(look, entries) {
  const items = entries.map(([name, value]) => h("div", "", h("dt", "", name), h("dd", "", value)));
  return h("dl", look, items);
}

/**
 * @param {string} what
 * @param {string} text
 */
export function codeBlock(what, text) {
  const copy = copyButton(what, () => text);
  return h("div", "code-block", h("pre", { tabindex: 0, role: "region", "aria-label": what }, text), copy);
}

/**
 * @param {string} what As in "samples".
 * @param {number} size
 * @param {(offset: number) => unknown} onTurn
 */
export function pager(what, size, onTurn) {
  let current = 0;
  const text = h("span", { class: "muted", "aria-live": "polite" });
  const previous = iconButton("left", `Previous ${what}`, () => onTurn(Math.max(0, current - size)));
  const next = iconButton("right", `Next ${what}`, () => onTurn(current + size));
  /**
   * @param {number} offset
   * @param {number} total
   * @param {boolean} hasMore Whether the counting stopped there.
   */
  function update(offset, total, hasMore = false) {
    current = offset;
    const all = `${whole(total)}${hasMore ? "+" : ""}`;
    setText(text, `${whole(offset + 1)}–${whole(Math.min(total, offset + size))} of ${all}`);
    enable(previous, offset > 0);
    enable(next, hasMore || offset + size < total);
  }
  return { element: h("div", "pager", text, previous, next), update };
}
