// What the engine makes of the chosen data: the check of its rows, and its samples as the model will see them.
import { ask, messageOf } from "../../lib/api.js";
import { fill, h, set } from "../../lib/dom.js";
import { FIRST_SETTINGS, firstSettingsOf, saveDraft } from "../../lib/draft.js";
import { sentence } from "../../lib/format.js";
import { oneAtATime } from "../../lib/pacing.js";
import { go, href } from "../../lib/router.js";
import { card, pager } from "../../ui/blocks.js";
import { button, enable, field, optionsOf } from "../../ui/controls.js";
import { loading, notice } from "../../ui/feedback.js";
import { icon } from "../../ui/icon.js";
import { withSuggestions } from "../../ui/menu.js";
import { findingsView } from "./findings.js";
import { sampleView, summaryView } from "./report.js";

/** @import { Draft } from "../../lib/draft.js" */
/** @import { DataReport, Settings } from "../../lib/types.js" */
/** @import { Suggestion } from "../../ui/menu.js" */

/** @typedef {{models: Suggestion[], files: string[]}} Known What the workspace has. */

/**
 * @typedef {object} Choices
 * @property {(fields: Settings) => Draft} draftWith An empty field stands for the default.
 * @property {() => string} obstacle Why there can be no samples yet, or else nothing.
 */

const SAMPLES_A_PAGE = 5;

/** @param {Settings} settings */
const holdsOutShare = (settings) =>
  !settings["data.validation_split"] && !Number.isNaN(Number(settings["data.validation"] ?? 0));

/**
 * Those that shape the samples. A share that is held out is left in, so that all the rows are shown.
 * @param {Draft} draft
 */
function samplingSettings(draft) {
  const settings = firstSettingsOf(draft);
  if (holdsOutShare(settings)) delete settings["data.validation"];
  return Object.fromEntries(
    Object.entries(settings).filter(([key]) => /^(model$|revision$|objective\.|data\.)/.test(key)),
  );
}

/**
 * @param {Settings} first
 * @param {string[]} splits
 * @param {string[]} files
 * @param {() => void} onChange
 */
function heldOutField(first, splits, files, onChange) {
  /** @type {(validation?: string, split?: string) => string} */
  const value = (validation = "", split = "") =>
    JSON.stringify({ "data.validation": validation, "data.validation_split": split });
  const now = value(first["data.validation"], first["data.validation_split"]);
  const share = holdsOutShare(first) && first["data.validation"];
  const labels = new Map([[value(share || FIRST_SETTINGS["data.validation"]), "Some of these rows"]]);
  for (const split of splits) labels.set(value("", split), `The split “${split}”`);
  for (const file of files) labels.set(value(file), file);
  if (!labels.has(now)) labels.set(now, first["data.validation_split"] ?? first["data.validation"] ?? "None");
  const select = h("select", { onchange: onChange }, optionsOf([...labels], now));
  return {
    element: field("Held-out rows", select, "Not trained on, so they show if the model got better."),
    settings: () => /** @type {Settings} */ (JSON.parse(select.value)),
  };
}

/**
 * @param {Choices} choices
 * @param {Known & {splits: string[]}} known Its files and splits are those that could be held out.
 * @param {AbortSignal} signal
 */
export function samplesPanel(choices, { models, files, splits }, signal) {
  const first = firstSettingsOf(choices.draftWith({}));
  const model = h("input", { value: first.model ?? FIRST_SETTINGS.model, spellcheck: "false", onchange: restart });
  const longest = first["data.max_length"];
  const length = h("input", { inputmode: "numeric", placeholder: "auto", value: longest, onchange: restart });
  const heldOut = heldOutField(first, splits, files, restart);
  const draft = () =>
    choices.draftWith({ model: model.value.trim(), "data.max_length": length.value.trim(), ...heldOut.settings() });

  function trainOnThis() {
    saveDraft(draft());
    go(href("new"));
  }

  let offset = 0;
  const pages = pager("samples", SAMPLES_A_PAGE, (to) => {
    offset = to;
    load();
  });
  const state = h("div", { class: "slot", "aria-live": "polite" });
  const [summary, samples, findings] = [h("div", "stack"), h("div", "stack"), h("div", "stack fading")];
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
  const check = card("Check of the rows", findings);
  check.hidden = true;
  const train = button(["Train on this", icon("right")], trainOnThis, "primary");

  /** @param {Node} reason */
  function showNothing(reason) {
    report.hidden = check.hidden = true;
    fill(state, reason);
  }

  const load = oneAtATime(
    async (isStale) => {
      const obstacle = choices.obstacle() || (model.value.trim() ? "" : "Choose a model to see the samples.");
      enable(train, !obstacle);
      if (obstacle) return showNothing(notice("info", obstacle));
      set(report, { "aria-busy": "true" });
      set(findings, { "aria-busy": offset === 0 && "true" });
      if (report.hidden) fill(state, loading("Splitting the text into tokens…"));
      /** @type {DataReport} */
      const answer = await ask("/api/data/samples", { settings: samplingSettings(draft()), offset }, signal);
      if (answer.findings) fill(findings, findingsView(answer.findings));
      if (isStale()) return;
      fill(state);
      fill(summary, summaryView(answer));
      fill(samples, answer.samples.map(sampleView));
      key.hidden = answer.train.trained_tokens === 0;
      pages.update(offset, answer.train.samples);
      set(report, { "aria-busy": null, hidden: false });
      set(findings, { "aria-busy": null });
      check.hidden = false;
    },
    (error) => showNothing(notice("bad", sentence(messageOf(error)))),
  );

  function restart() {
    offset = 0;
    load();
  }
  load();

  const tokenising = h(
    "div",
    "fields",
    field(
      "Model",
      withSuggestions(model, "Known models", models),
      "Its tokenizer and chat template shape the samples.",
    ),
    field("Longest sample, in tokens", length, "Longer ones are cut."),
    heldOut.element,
  );
  return { cards: [check, card("Samples", tokenising, state, report)], train, draft, restart };
}
