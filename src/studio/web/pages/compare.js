import { get, runUrl } from "../lib/api.js";
import { fill, h, ifChanged, set } from "../lib/dom.js";
import { duration, heading, whole } from "../lib/format.js";
import { poll } from "../lib/pacing.js";
import { go, href } from "../lib/router.js";
import { card, liveTable, pageHeader, table } from "../ui/blocks.js";
import { button, checkbox, enable, iconButton, optionsOf } from "../ui/controls.js";
import { emptyState, errorSlot } from "../ui/feedback.js";
import { swatch } from "../ui/line-chart.js";
import { lastValues, metricCharts } from "../ui/metric-charts.js";
import { isUnderWay } from "../ui/run-status.js";
import { settingName } from "../ui/setting-name.js";

/** @import { PageMaker, Route } from "../lib/router.js" */
/** @import { Key, Metrics, Run, RunDetails, Settings } from "../lib/types.js" */

/** @type {[string, (run: Run) => string][]} */
const PROGRESS = [
  ["Status", (run) => heading(run.status)],
  ["Steps", (run) => whole(run.step)],
  ["Time", (run) => duration(run.seconds)],
];

/**
 * A long run's curves end in an average, so these come from the run itself, as on its own page.
 * @type {Map<string, (run: Run) => number | null>}
 */
const NEWEST = new Map([
  ["train/reward", (run) => run.reward],
  ["train/loss", (run) => run.loss],
  ["train/tokens_per_second", (run) => run.tokens_per_second],
]);

/**
 * A finished run is scored as it was saved, which with a best checkpoint is not where its curves end.
 * @param {string} chart
 * @param {RunDetails} run
 */
function resultOf(chart, run) {
  const group = "validation/";
  return chart.startsWith(group) ? run.scores?.[chart.slice(group.length)] : NEWEST.get(chart)?.(run);
}

/** Left to themselves, these follow the free memory and the run's folder, and so differ between any two runs. */
const INCIDENTAL_KEYS = ["parallel.memory_limit", "parallel.offload_dir"];

/** @param {string[]} names */
const headingsOf = (names) => names.map((name, i) => h("span", "named", swatch(i), name));

/**
 * @param {RunDetails} run
 * @param {Settings} defaults For a run that has not started, and so has only the keys that it was given.
 * @returns {Settings}
 */
function settingsOf(run, defaults) {
  const { output: _, ...settings } = run.resolved ?? { ...defaults, ...run.settings };
  for (const key of INCIDENTAL_KEYS) settings[key] = run.settings[key] ?? defaults[key];
  return { ...settings, processes: String(run.nproc ?? "–"), replicas: String(run.replicas ?? 1) };
}

/**
 * @param {string[]} names
 * @param {Settings[]} all
 * @param {boolean} differencesOnly
 * @param {Key[]} schema
 */
function settingsTable(names, all, differencesOnly, schema) {
  const keys = [...new Set(all.flatMap(Object.keys))];
  const rows = keys.flatMap((key) => {
    const values = all.map((settings) => settings[key] ?? "–");
    const differs = new Set(values).size > 1;
    const cells = values.map((value) => h(differs ? "strong" : "span", "", value));
    return differs || !differencesOnly ? [[settingName(key, schema), ...cells]] : [];
  });
  if (rows.length > 0) return table("Settings of each run", ["Setting", ...headingsOf(names)], rows);
  return h(
    "p",
    "muted",
    names.length > 1 ? "These runs have the same settings." : "Add another run to see differences.",
  );
}

/** @type {PageMaker} */
export async function comparePage({ route, signal }) {
  /** @type {{keys: Key[]}} */
  const { keys } = await get("/api/schema", signal);
  const defaults = Object.fromEntries(keys.map((key) => [key.name, key.default]));
  const idsOf = (/** @type {Route} */ { query }) => [...new Set(query.get("runs")?.split(",").filter(Boolean))];
  let ids = idsOf(route);
  /** @type {Map<string, {state: string, run: RunDetails, metrics: Metrics}>} */
  const loaded = new Map();

  const choose = (/** @type {string[]} */ chosen) => go(href("compare", { runs: chosen.join(",") }));
  const error = errorSlot();
  const charts = metricCharts();
  const chips = h("div", "row");
  const chat = h("a", { class: "button small", hidden: true }, "Chat with both");
  const others = h("select", { "aria-label": "Run to add" });
  const add = button("Add", () => choose([...ids, others.value]));
  const differences = checkbox("Differences only", { checked: true, onchange: () => refresh() });
  const [results, settings] = [liveTable("Results of each run"), h("div")];
  const empty = emptyState("Choose the runs to compare", [
    "Add them above, or tick them on the ",
    h("a", { href: href("runs") }, "Runs"),
    " page. Their curves are laid over each other, and their settings side by side.",
  ]);
  const noRuns = emptyState(
    "There are no runs to compare yet",
    "Train twice with different settings, and see here which did better.",
    h("a", { class: "button primary", href: href("new") }, "Start a run"),
  );
  const content = h(
    "div",
    { class: "stack", hidden: true },
    h("div", "row spread", chips, h("div", "row wide", chat, charts.smoothing)),
    charts.element,
    h("div", "compared", card("Results", results.element), card(["Settings", differences.element], settings)),
  );

  const showOthers = ifChanged((/** @type {[string, string][]} */ options) => {
    fill(others, optionsOf(options.length > 0 ? options : [["", "No other runs"]], others.value));
    enable(add, options.length > 0);
  });
  const showChips = ifChanged((/** @type {[string, string][]} */ runs) => {
    const all = runs.map(([id, name], i) => {
      const remove = iconButton("close", `Remove ${name}`, () => {
        others.focus({ preventScroll: true });
        choose(ids.filter((other) => other !== id));
      });
      return h("span", "chip", swatch(i), h("a", { href: href(`runs/${id}`) }, name), remove);
    });
    fill(chips, all);
  });
  const showResults = ifChanged((/** @type {string[]} */ names, /** @type {string[][]} */ rows) =>
    results.update(["Result", ...headingsOf(names)], rows),
  );
  const showSettings = ifChanged((/** @type {[string[], Settings[], boolean]} */ ...given) =>
    fill(settings, settingsTable(...given, keys)),
  );

  /**
   * Fetches a run's curves only if it has moved on.
   * @param {Run} listed
   */
  async function detailsOf(listed) {
    const state = JSON.stringify(listed);
    const known = loaded.get(listed.id);
    if (known?.state === state) return known;
    const [run, metrics] = await Promise.all(["", "/metrics"].map((part) => get(runUrl(listed.id, part), signal)));
    loaded.set(listed.id, { state, run, metrics });
    return { run: /** @type {RunDetails} */ (run), metrics: /** @type {Metrics} */ (metrics) };
  }

  let isLive = false;
  async function load() {
    /** @type {{runs: Run[]}} */
    const { runs } = await get("/api/runs", signal);
    const listed = ids.flatMap((id) => runs.find((run) => run.id === id) ?? []);
    const compared = await Promise.all(listed.map(detailsOf));
    const names = listed.map(({ name }) => name);
    isLive = listed.some(isUnderWay);
    error.clear();
    noRuns.hidden = runs.length > 0;
    empty.hidden = runs.length === 0 || listed.length > 0;
    content.hidden = listed.length === 0;
    showOthers(runs.filter(({ id }) => !ids.includes(id)).map(({ id, name }) => [id, name]));
    showChips(listed.map(({ id, name }) => [id, name]));
    const sources = compared.map(({ run, metrics }, colour) => ({ run, colour, metrics }));
    const progress = PROGRESS.map(([title, write]) => [title, ...listed.map(write)]);
    showResults(names, [...progress, ...lastValues(sources, resultOf)]);
    chat.hidden = listed.length !== 2 || !listed.every((run) => run.can_chat);
    if (!chat.hidden) set(chat, { href: href(`runs/${listed[1].id}/chat`, { with: listed[0].id }) });
    const allSettings = compared.map(({ run }) => settingsOf(run, defaults));
    showSettings(names, allSettings, differences.input.checked);
    charts.update(sources, { isAlone: false, absence: () => "None of these runs has any yet" });
  }

  await load();
  const refresh = poll(load, { signal, everyMs: () => (isLive ? 1500 : 5000), onError: error.show });
  const header = pageHeader("Compare", "Find out which settings made the difference.", h("div", "adder", others, add));
  return {
    element: h("div", "stack", header, error.element, noRuns, empty, content),
    show(next) {
      ids = idsOf(next);
      refresh();
    },
  };
}
