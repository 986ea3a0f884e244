import { get } from "../../lib/api.js";
import { arrange, h, setText, viewsByKey } from "../../lib/dom.js";
import { poll } from "../../lib/pacing.js";
import { go, href } from "../../lib/router.js";
import { pageHeader } from "../../ui/blocks.js";
import { button, enable, optionsOf } from "../../ui/controls.js";
import { emptyState, errorSlot } from "../../ui/feedback.js";
import { icon } from "../../ui/icon.js";
import { isActive, isUnderWay } from "../../ui/run-status.js";
import { groupRow, headRow, runRow } from "./rows.js";
import { welcome } from "./welcome.js";

/** @import { PageMaker } from "../../lib/router.js" */
/** @import { Run } from "../../lib/types.js" */

/** @type {[string, string][]} */
const FILTERS = [
  ["", "All runs"],
  ["starting running stopping", "Running"],
  ["queued", "Queued"],
  ["finished", "Finished"],
  ["stopped", "Stopped"],
  ["failed", "Failed"],
];

/** @param {Run[]} runs */
function groupsOf(runs) {
  const queue = runs.filter(({ status }) => status === "queued");
  return [
    { title: "In progress", runs: runs.filter(isActive) },
    { title: "Queue", runs: queue.sort((a, b) => (a.queue_position ?? 0) - (b.queue_position ?? 0)) },
    { title: "Earlier", runs: runs.filter((run) => !isUnderWay(run)) },
  ].filter((group) => group.runs.length > 0);
}

/** @type {PageMaker} */
export async function runsPage({ signal }) {
  /** @type {Run[]} */
  let runs = [];
  /** @type {Set<string>} */
  const selected = new Set();

  const error = errorSlot();
  const search = h("input", { type: "search", placeholder: "Search runs", "aria-label": "Search runs", oninput: draw });
  const filter = h("select", { "aria-label": "Status", onchange: draw }, optionsOf(FILTERS));
  const compare = button("", () => go(href("compare", { runs: selectedIds().join(",") })));
  compare.title = "Tick two runs or more";
  const body = h("tbody");
  const table = h("div", "card flush", h("table", "runs", h("thead", "", headRow()), body));
  const noMatch = emptyState("No run matches", "Search by name, model or data, or choose another status.");
  const newRun = h("a", { class: "button primary", href: href("new") }, icon("plus"), "New run");
  const header = pageHeader("Runs", "Each run trains one model. It goes on if you close the studio.", newRun);
  const toolbar = h("div", "toolbar", search, filter, compare);
  const introduction = welcome();
  const element = h("div", "stack");

  const selectedIds = () => runs.map(({ id }) => id).filter((id) => selected.has(id));
  const groupOf = viewsByKey(groupRow);
  const rowOf = viewsByKey((id) =>
    runRow({
      onSelect(isSelected) {
        if (isSelected) selected.add(id);
        else selected.delete(id);
        draw();
      },
      onChange: () => refresh(),
      onDeleted: () => refresh().then(() => header.querySelector("h1")?.focus({ preventScroll: true })),
    }),
  );

  /** @param {Run} run */
  function matches(run) {
    const text = [run.name, run.model, run.data, run.method].join(" ").toLowerCase();
    const words = search.value.toLowerCase().split(" ");
    return (!filter.value || filter.value.includes(run.status)) && words.every((word) => text.includes(word));
  }

  function draw() {
    const groups = groupsOf(runs.filter(matches));
    const hasTitles = groups.some(({ title }) => title !== "Earlier");
    const rows = groups.flatMap((group) => [
      ...(hasTitles ? [groupOf(group.title)] : []),
      ...group.runs.map((run) => rowOf(run.id).show(run)),
    ]);
    arrange(body, rows);
    const count = selectedIds().length;
    setText(compare, count > 0 ? `Compare ${count} selected` : "Compare selected");
    enable(compare, count > 1);
    const content = runs.length > 0 ? [toolbar, rows.length > 0 ? table : noMatch] : [introduction];
    // The welcome has the first step.
    newRun.hidden = runs.length === 0;
    arrange(element, [header, error.element, ...content]);
  }

  async function load() {
    runs = (await get("/api/runs", signal)).runs;
    error.clear();
    draw();
  }
  await load();
  const everyMs = () => (runs.some(isUnderWay) ? 1000 : 3000);
  const refresh = poll(load, { signal, everyMs, onError: error.show });
  return { element };
}
