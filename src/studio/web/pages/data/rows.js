// The rows as the files have them, a page at a time, and a search through all of them.
import { ask, messageOf, readingSettings } from "../../lib/api.js";
import { fill, h, set } from "../../lib/dom.js";
import { sentence } from "../../lib/format.js";
import { debounced, oneAtATime, successiveSignals } from "../../lib/pacing.js";
import { liveTable, pager } from "../../ui/blocks.js";
import { loading, notice } from "../../ui/feedback.js";

/** @import { FoundRows, Settings } from "../../lib/types.js" */

const ROWS_A_PAGE = 20;
const LONGEST_CELL = 400;
const SHOWN_BEFORE_MATCH = 40;

/**
 * @param {Settings} settings Only those that say how to read `data.train` are used.
 * @param {{search?: string, offset?: number}} query
 * @param {AbortSignal} signal
 * @returns {Promise<FoundRows>}
 */
export function findRows(settings, query, signal) {
  return ask("/api/data/rows", { settings: readingSettings(settings), ...query }, signal);
}

/**
 * A cell shows only a few lines, so it starts shortly before its first match.
 * @param {string} text
 * @param {RegExp | null} words
 */
function cellView(text, words) {
  const match = words ? text.search(words) : 0;
  const start = match > 2 * SHOWN_BEFORE_MATCH ? match - SHOWN_BEFORE_MATCH : 0;
  const end = start + LONGEST_CELL;
  const shown = `${start > 0 ? "…" : ""}${text.slice(start, end)}${end < text.length ? "…" : ""}`;
  const parts = words ? shown.split(words).map((part, i) => (i % 2 === 1 ? h("mark", "", part) : part)) : [shown];
  return h("div", "cell", parts);
}

/** @param {string} search */
function patternOf(search) {
  const words = search.split(/\s+/).map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  return search ? new RegExp(`(${words.join("|")})`, "i") : null;
}

/**
 * @param {() => Settings} settings
 * @param {AbortSignal} signal
 */
export function rowBrowser(settings, signal) {
  const nextSignal = successiveSignals(signal);
  const input = h("input", { type: "search", placeholder: "Search the rows", "aria-label": "Search the rows" });
  const table = liveTable("Rows");
  const frame = h("div", "first-rows fading", table.element);
  const state = h("div", { class: "slot", "aria-live": "polite" });
  let [offset, current] = [0, signal];

  /** @param {FoundRows} found */
  function show({ columns, rows, places, total, has_more }, search = "") {
    const words = patternOf(search);
    const cells = rows.map((row, i) => [
      h("span", "place help", places[i]),
      ...row.map((text) => cellView(text, words)),
    ]);
    table.update(["Where", ...columns], cells);
    table.element.scrollTop = 0;
    pages.update(offset, total, has_more);
    set(frame, { "aria-busy": null, hidden: rows.length === 0 });
    pages.element.hidden = rows.length === 0;
    fill(state, rows.length === 0 && search && notice("info", `No row has “${search}”. Try fewer or shorter words.`));
  }

  const load = oneAtATime(
    async (isStale) => {
      const search = input.value.trim();
      set(frame, { "aria-busy": "true" });
      if (frame.hidden) fill(state, loading("Searching…"));
      const found = await findRows(settings(), { search, offset }, current);
      if (!isStale()) show(found, search);
    },
    (error) => {
      frame.hidden = pages.element.hidden = true;
      fill(state, notice("bad", sentence(messageOf(error))));
    },
  );

  /** A search through a large file takes long, so one that nobody waits for is given up. */
  function turnTo(to = 0) {
    [offset, current] = [to, nextSignal()];
    load();
  }
  const pages = pager("rows", ROWS_A_PAGE, turnTo);
  input.addEventListener("input", debounced(turnTo));
  const element = h("div", "row-browser", h("div", "row spread", input, pages.element), state, frame);
  return { element, show, restart: () => turnTo() };
}
