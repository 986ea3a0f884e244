import { get } from "../../lib/api.js";
import { fill, h } from "../../lib/dom.js";
import { draftOf, FIRST_SETTINGS, loadDraft, saveDraft } from "../../lib/draft.js";
import { successiveSignals } from "../../lib/pacing.js";
import { pageHeader } from "../../ui/blocks.js";
import { button } from "../../ui/controls.js";
import { fileSuggestions, modelSuggestions } from "../../ui/suggestions.js";
import { editor } from "./editor.js";
import { hubTokenButton } from "./hub-token.js";
import { copyPicker, importPicker } from "./sources.js";

/** @import { PageMaker } from "../../lib/router.js" */

/** Those that need no other setting. */
const REWARDS = [
  { value: "exact_match", detail: "it equals the expected answer" },
  { value: "number", detail: "it ends in the right number" },
  { value: "json", detail: "it is valid JSON" },
  { value: "length", detail: "it is short" },
];

/** @type {PageMaker} */
export async function newRunPage({ signal }) {
  const [{ keys }, { runs }, models, files] = await Promise.all([
    get("/api/schema", signal),
    get("/api/runs", signal),
    modelSuggestions(signal),
    fileSuggestions(signal),
  ]);
  const shares = [
    { value: "0.1", detail: "hold out a tenth" },
    { value: "none", detail: "train on everything" },
  ];
  const suggestions = {
    "objective.teacher": models,
    "objective.reward": REWARDS,
    "data.train": files,
    "data.validation": [...shares, ...files],
  };
  const nextSignal = successiveSignals(signal);
  const origin = h("div", { class: "slot", "aria-live": "polite" });
  const place = h("div");

  /** @param {Node} [note] Where the draft came from. */
  function showDraft(note) {
    fill(origin, note);
    fill(place, editor(loadDraft(), keys, suggestions, nextSignal()));
  }
  function reset() {
    saveDraft(draftOf(FIRST_SETTINGS));
    showDraft();
  }
  showDraft();

  const actions = [
    ...importPicker(showDraft),
    copyPicker(runs, showDraft),
    hubTokenButton("Hub token", showDraft),
    button("Reset", reset),
  ];
  const header = pageHeader("New run", "A model and some data are enough. The rest has good defaults.", actions);
  return { element: h("div", "stack", header, origin, place) };
}
