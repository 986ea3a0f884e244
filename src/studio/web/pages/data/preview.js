// One file or data set: its rows, the mapping of its columns, and the samples that come of them.
import { fill, h } from "../../lib/dom.js";
import { lastPart, sentence } from "../../lib/format.js";
import { card } from "../../ui/blocks.js";
import { button } from "../../ui/controls.js";
import { loading } from "../../ui/feedback.js";
import { choicesFor, draftSettingsFor } from "./choices.js";
import { mappingForm } from "./mapping-form.js";
import { startMix } from "./mix.js";
import { rowBrowser } from "./rows.js";
import { samplesPanel } from "./samples.js";
import { openSource } from "./source.js";

/** @import { FoundRows } from "../../lib/types.js" */
/** @import { Known } from "./samples.js" */

/**
 * @param {string} path
 * @param {Known} known
 * @param {AbortSignal} signal
 */
export function preview(path, known, signal) {
  const title = known.files.includes(path) ? lastPart(path) : path;
  const element = h("div", "stack", card(title, loading("Reading the rows…")));
  const given = draftSettingsFor(path);

  /** @param {Node} status */
  const onWait = (status) => fill(element, card(title, h("div", "fields narrow", source.fields), status));

  /**
   * @param {FoundRows} contents
   * @param {AbortSignal} current
   */
  function onRead(contents, current) {
    const choices = choicesFor(path, contents.columns, source.settings());
    const others = { ...known, files: known.files.filter((file) => file !== path) };
    const samples = samplesPanel(choices, { ...others, splits: source.otherSplits() }, current);
    const rows = rowBrowser(() => ({ ...given, ...source.settings(), "data.train": path }), current);
    rows.show(contents);
    function remap() {
      choices.remapped();
      samples.restart();
    }
    const mix = button("Mix with…", () => startMix(samples.draft(), others.files));
    const notes = contents.notes.map((note) => h("p", "help", sentence(note)));
    const form = mappingForm(contents.columns, choices.mapping, remap, source.fields);
    fill(element, card([title, mix, samples.train], rows.element, notes, form), samples.cards);
  }

  const source = openSource(path, given, { onWait, onRead }, signal);
  return element;
}
