// One file: its rows, the mapping of its columns, and the samples that come of them.
import { ask, isAbort, messageOf, readTable } from "../../lib/api.js";
import { fill, h, set } from "../../lib/dom.js";
import { FIRST_SETTINGS, saveDraft } from "../../lib/draft.js";
import { lastPart, sentence } from "../../lib/format.js";
import { oneAtATime, successiveSignals } from "../../lib/pacing.js";
import { go, href } from "../../lib/router.js";
import { card, pager, table } from "../../ui/blocks.js";
import { button, enable, field } from "../../ui/controls.js";
import { loading, notice } from "../../ui/feedback.js";
import { icon } from "../../ui/icon.js";
import { withSuggestions } from "../../ui/menu.js";
import { choicesFor, draftSettingsFor, samplingSettings } from "./choices.js";
import { mappingForm } from "./mapping-form.js";
import { sampleView, summaryView } from "./report.js";

/** @import { DataReport, Settings, Table } from "../../lib/types.js" */
/** @import { Suggestion } from "../../ui/menu.js" */

/** @typedef {{settings: () => Settings, element: HTMLElement}} Opening The field that says how to open the file. */

const SHEET = { key: "data.sheet", label: "Sheet", help: "If several have rows." };
const ENCODING = { key: "data.encoding", label: "Encoding", help: "If it is not UTF-8, as in windows-1250." };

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
 * @param {string} path
 * @param {Table} contents
 * @param {Suggestion[]} models
 * @param {Opening} opening
 * @param {AbortSignal} signal
 */
function inspection(path, contents, models, opening, signal) {
  const choices = choicesFor(path, contents.columns);
  const { mapping, first } = choices;
  const model = h("input", { value: first.model ?? FIRST_SETTINGS.model, spellcheck: "false", onchange: restart });
  const longest = first["data.max_length"];
  const length = h("input", { inputmode: "numeric", placeholder: "auto", value: longest, onchange: restart });
  const draft = () =>
    choices.draftWith({
      model: model.value.trim(),
      "data.max_length": length.value.trim(),
      ...opening.settings(),
    });

  function remap() {
    choices.remapped();
    restart();
  }

  function trainOnThis() {
    saveDraft(draft());
    go(href("new"));
  }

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
  const train = button(["Train on this", icon("right")], trainOnThis, "primary");

  /** @param {Node} reason */
  function showNothing(reason) {
    report.hidden = true;
    fill(state, reason);
  }

  const load = oneAtATime(
    async (isStale) => {
      const obstacle = choices.obstacle() || (model.value.trim() ? "" : "Choose a model to see the samples.");
      enable(train, !obstacle);
      if (obstacle) return showNothing(notice("info", obstacle));
      set(report, { "aria-busy": "true" });
      if (report.hidden) fill(state, loading("Splitting the text into tokens…"));
      /** @type {DataReport} */
      const answer = await ask("/api/data/samples", { settings: samplingSettings(draft()), offset }, signal);
      if (isStale()) return;
      fill(state);
      fill(summary, summaryView(answer));
      fill(samples, answer.samples.map(sampleView));
      key.hidden = answer.train.trained_tokens === 0;
      pages.update(offset, answer.train.samples);
      set(report, { "aria-busy": null, hidden: false });
    },
    (error) => showNothing(notice("bad", sentence(messageOf(error)))),
  );

  function restart() {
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
    card(
      [lastPart(path), train],
      rowsTable(contents),
      notes,
      mappingForm(contents.columns, mapping, remap, opening.element),
    ),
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
  const given = draftSettingsFor(path);
  const nextSignal = successiveSignals(signal);
  const { key, label, help } = /\.xls[xm]$/i.test(path) ? SHEET : ENCODING;
  const input = h("input", { value: given[key], placeholder: "auto", spellcheck: "false", onchange: read });
  const settings = () => ({ [SHEET.key]: "", [ENCODING.key]: "", [key]: input.value.trim() });
  const opening = { settings, element: field(label, input, help) };

  async function read() {
    const [reading, hadFocus] = [nextSignal(), document.activeElement === input];
    try {
      const contents = await readTable({ ...given, "data.train": path, ...settings() }, reading);
      fill(element, inspection(path, contents, models, opening, reading));
    } catch (error) {
      if (isAbort(error)) return;
      fill(element, card(lastPart(path), notice("bad", sentence(messageOf(error))), opening.element));
    }
    if (hadFocus) input.focus();
  }
  read();
  return element;
}
