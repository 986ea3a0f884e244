import { get, runUrl } from "../../lib/api.js";
import { fill, h, set } from "../../lib/dom.js";
import { poll, successiveSignals } from "../../lib/pacing.js";
import { go, href } from "../../lib/router.js";
import { errorSlot } from "../../ui/feedback.js";
import { runActions } from "../../ui/run-actions.js";
import { isUnderWay } from "../../ui/run-status.js";
import { chartsTab } from "./charts.js";
import { chatTab } from "./chat.js";
import { completionsTab, samplesCompletions } from "./completions.js";
import { exportTab } from "./export.js";
import { labelTab } from "./label.js";
import { logTab } from "./log.js";
import { overview } from "./overview.js";
import { predictionsTab } from "./predictions.js";
import { replicasTab } from "./replicas.js";
import { reportTab } from "./report.js";
import { serveTab } from "./serve.js";
import { settingsTab } from "./settings.js";

/** @import { PageMaker } from "../../lib/router.js" */
/** @import { RunDetails } from "../../lib/types.js" */

/**
 * @typedef {object} Tab
 * @property {HTMLElement} element
 * @property {(run: RunDetails) => unknown} update Called at each poll of the run, which waits for it.
 * @property {Node} [tools] Stands beside the tabs.
 * @property {() => boolean} [isBusy] Whether it wants frequent polls although the run is at rest.
 */

/** @typedef {(context: {id: string, run: RunDetails, signal: AbortSignal, refresh: () => Promise<void>, query?: URLSearchParams}) => Tab} TabMaker */

/** @type {Map<string, {label: string, make: TabMaker, applies?: (run: RunDetails) => boolean}>} */
const TABS = new Map([
  ["report", { label: "Report", make: reportTab }],
  ["charts", { label: "Charts", make: chartsTab }],
  ["completions", { label: "Completions", make: completionsTab, applies: samplesCompletions }],
  ["chat", { label: "Chat", make: chatTab }],
  ["predictions", { label: "Predictions", make: predictionsTab }],
  ["replicas", { label: "Timeline", make: replicasTab }],
  ["log", { label: "Log", make: logTab }],
  ["settings", { label: "Settings", make: settingsTab }],
  ["export", { label: "Export", make: exportTab }],
  ["label", { label: "Label", make: labelTab, applies: (run) => run.has_weights }],
  ["serve", { label: "Serve", make: serveTab, applies: (run) => run.has_weights }],
]);

/** @type {PageMaker} */
export async function runPage({ route, signal }) {
  const id = route.path[1];
  /** @type {RunDetails} */
  let run = await get(runUrl(id), signal);
  /** @type {Tab | null} */
  let tab = null;
  let isBeingDeleted = false;
  let awaitsReport = false;
  const nextSignal = successiveSignals(signal);
  const error = errorSlot();

  const actions = runActions({
    onChange() {
      isBeingDeleted = false;
      return refresh();
    },
    onDeleting() {
      isBeingDeleted = true;
      // Waits for a poll under way, which would ask for a run that is gone.
      return refresh();
    },
    onDeleted: () => go(href("runs")),
  });
  const top = overview(id, actions.element);
  const links = [...TABS].map(([name, { label }]) => h("a", { href: href(`runs/${id}/${name}`) }, label));
  const tabs = h("nav", { class: "tabs", "aria-label": "Parts of the run" }, links);
  const [tools, panel] = [h("div", "row"), h("div")];

  function draw() {
    top.update(run);
    actions.update(run);
    for (const [i, { applies }] of [...TABS.values()].entries()) links[i].hidden = applies?.(run) === false;
  }
  /**
   * An address that names no tab shows the charts until the run has finished, and then its report.
   * @param {string} wanted
   * @param {URLSearchParams} [query]
   */
  function openTab(wanted, query) {
    awaitsReport = !TABS.has(wanted) && run.status !== "finished";
    const name = TABS.has(wanted) ? wanted : awaitsReport ? "charts" : "report";
    for (const link of links) set(link, { "aria-current": link.hash.endsWith(`/${name}`) && "page" });
    tab = TABS.get(name)?.make({ id, run, signal: nextSignal(), refresh, query }) ?? null;
    fill(tools, tab?.tools);
    fill(panel, tab?.element);
  }
  async function load() {
    if (isBeingDeleted) return;
    run = await get(runUrl(id), signal);
    draw();
    if (awaitsReport && run.status === "finished") openTab("");
    await tab?.update(run);
    error.clear();
  }
  draw();
  const everyMs = () => (isUnderWay(run) || tab?.isBusy?.() ? 700 : 3000);
  const refresh = poll(load, { signal, everyMs, onError: (failure) => isBeingDeleted || error.show(failure) });

  return {
    element: h("div", "stack", top.elements, h("div", "tab-bar", tabs, tools), error.element, panel),
    show({ path, query }) {
      openTab(path[2], query);
      refresh();
    },
  };
}
