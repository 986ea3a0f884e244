// One file: its rows, the mapping of its columns, and the samples that come of them.
import { ask, isAbort, messageOf } from "../../lib/api.js";
import { fill, h, set } from "../../lib/dom.js";
import { FIRST_SETTINGS, loadDraft, saveDraft, valuesOf } from "../../lib/draft.js";
import { lastPart, sentence } from "../../lib/format.js";
import { guessMapping, MAPPING_KEYS, missingRoles, settingsOf } from "../../lib/mapping.js";
import { oneAtATime } from "../../lib/pacing.js";
import { go, href } from "../../lib/router.js";
import { card, pager, table } from "../../ui/blocks.js";
import { button, enable, field } from "../../ui/controls.js";
import { loading, notice } from "../../ui/feedback.js";
import { icon } from "../../ui/icon.js";
import { withSuggestions } from "../../ui/menu.js";
import { mappingForm } from "./mapping-form.js";
import { sampleView, summaryView } from "./report.js";

/** @import { Mapping } from "../../lib/mapping.js" */
/** @import { DataReport, Settings, Table } from "../../lib/types.js" */
/** @import { Suggestion } from "../../ui/menu.js" */

const SAMPLES_A_PAGE = 5;
const LONGEST_CELL = 400;

/** @param {Table} contents */
function rowsTable({ columns, rows }) {
  const cell = (/** @type {string} */ text) =>
    h("div", "cell", text.length > LONGEST_CELL ? `${text.slice(0, LONGEST_CELL)}…` : text);
  const cells = rows.map((row) => row.map(cell));
  return h("div", "first-rows", table("First rows", columns, cells));
}

/**
 * Puts the choices into the draft, in place of those for an earlier file.
 * @param {Settings} settings
 */
function trainOn(settings) {
  const draft = loadDraft();
  for (const key of MAPPING_KEYS) delete draft.values[key];
  saveDraft({ ...draft, values: { ...draft.values, ...valuesOf(settings) } });
  go(href("new"));
}

/**
 * @param {string} path
 * @param {Table} contents
 * @param {Suggestion[]} models
 * @param {AbortSignal} signal
 */
function inspection(path, contents, models, signal) {
  const store = `shardtune.mapping ${JSON.stringify([path, contents.columns])}`;
  /** @type {Mapping} */
  const mapping = JSON.parse(sessionStorage.getItem(store) ?? "null") ?? guessMapping(contents.columns);
  const { values } = loadDraft();
  const model = h("input", {
    value: values.model?.[0] || FIRST_SETTINGS.model,
    spellcheck: "false",
    onchange: restart,
  });
  const longest = values["data.max_length"]?.[0];
  const length = h("input", { inputmode: "numeric", placeholder: "2048", value: longest, onchange: restart });
  const settings = () => ({
    model: model.value.trim(),
    "data.train": path,
    "data.max_length": length.value.trim(),
    ...settingsOf(mapping),
  });

  let offset = 0;
  const pages = pager("samples", SAMPLES_A_PAGE, (to) => {
    offset = to;
    load();
  });
  const [state, summary, samples] = [
    h("div", { class: "slot", "aria-live": "polite" }),
    h("div", "stack"),
    h("div", "stack"),
  ];
  const key = h(
    "p",
    "muted",
    "The model learns to write the ",
    h("mark", "", "marked text"),
    ", and only reads the rest.",
  );
  const report = h(
    "div",
    { class: "stack fading", hidden: true },
    summary,
    h("div", "row spread", key, pages.element),
    samples,
  );
  const train = button(["Train on this", icon("right")], () => trainOn(settings()), "primary");

  /** @param {Node} reason */
  function showNothing(reason) {
    report.hidden = true;
    fill(state, reason);
  }

  const load = oneAtATime(
    async (isStale) => {
      const missing = [...missingRoles(mapping).map(({ label }) => `a column for “${label}”`)];
      if (!model.value.trim()) missing.push("a model");
      enable(train, missing.length === 0);
      if (missing.length > 0) return showNothing(notice("info", `Choose ${missing.join(" and ")} to see the samples.`));
      set(report, { "aria-busy": "true" });
      if (report.hidden) fill(state, loading("Splitting the text into tokens…"));
      const given = Object.fromEntries(Object.entries(settings()).filter(([, value]) => value));
      /** @type {DataReport} */
      const answer = await ask("/api/data/samples", { settings: given, offset }, signal);
      if (isStale()) return;
      fill(state);
      fill(summary, summaryView(answer));
      fill(samples, answer.samples.map(sampleView));
      pages.update(offset, answer.train.samples);
      set(report, { "aria-busy": null, hidden: false });
    },
    (error) => showNothing(notice("bad", sentence(messageOf(error)))),
  );

  function restart() {
    sessionStorage.setItem(store, JSON.stringify(mapping));
    offset = 0;
    load();
  }
  load();

  const notes = contents.notes.map((note) => h("p", "help", sentence(note)));
  const tokenising = h(
    "div",
    "fields",
    field(
      "Model",
      withSuggestions(model, "Known models", models),
      "Its tokenizer and chat template shape the samples.",
    ),
    field("Longest sample, in tokens", length, "Longer ones are cut."),
  );
  return [
    card([lastPart(path), train], rowsTable(contents), notes, mappingForm(contents.columns, mapping, restart)),
    card("Samples", tokenising, state, report),
  ];
}

/**
 * @param {string} path
 * @param {Suggestion[]} models
 * @param {AbortSignal} signal
 */
export function preview(path, models, signal) {
  const element = h("div", "stack", card(lastPart(path), loading("Reading the file…")));
  ask("/api/data/columns", { settings: { "data.train": path } }, signal).then(
    (contents) => fill(element, inspection(path, contents, models, signal)),
    (error) => isAbort(error) || fill(element, card(lastPart(path), notice("bad", sentence(messageOf(error))))),
  );
  return element;
}
