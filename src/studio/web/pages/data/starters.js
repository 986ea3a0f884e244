// Ways to begin without a file of one's own: a sample data set, or one from the Hub.
import { send } from "../../lib/api.js";
import { h, set } from "../../lib/dom.js";
import { loadDraft, saveDraft, withSample } from "../../lib/draft.js";
import { counted } from "../../lib/format.js";
import { go, href } from "../../lib/router.js";
import { card } from "../../ui/blocks.js";
import { button, field } from "../../ui/controls.js";
import { confirmAction } from "../../ui/dialog.js";

/** @import { SampleSet } from "../../lib/types.js" */

const TASK_NAMES = new Map([
  ["answers", "Teach answers"],
  ["preferences", "Preferences"],
  ["rewards", "Rewards"],
  ["classify", "Classify"],
  ["number", "Predict a number"],
]);

/**
 * @param {SampleSet[]} sets
 * @param {(path: string) => Promise<void>} onAdded
 */
export function sampleSetsCard(sets, onAdded) {
  const items = sets.map(({ name, title, description, task, rows }, index) => {
    async function use() {
      const { path, settings } = await send("POST", `/api/samples/${name}`);
      saveDraft(withSample(loadDraft(), settings));
      await onAdded(path);
    }
    const chooser = button("Use this", use, index === 0 ? "small primary" : "small");
    set(chooser, { "aria-label": `Use this: ${title}` });
    const facts = h("span", "help", `${TASK_NAMES.get(task)} · ${counted(rows, "row")}`);
    return h("li", "", h("h3", "", title), h("p", "muted", description), h("div", "row spread", facts, chooser));
  });
  const text = "Nothing to upload yet? The program makes these up, so you can try each task. Begin with the first.";
  return card("Sample data sets", h("p", "muted", text), h("ul", "sample-sets", items));
}

export function hubButton() {
  return button("From the Hub", async () => {
    const id = h("input", { required: true, spellcheck: "false", placeholder: "owner/name" });
    const help = "As on its page on the Hugging Face Hub, whose address works too. Nothing is downloaded yet.";
    const body = [field("Data set", id, help)];
    const isGiven = await confirmAction({
      title: "Use a data set from the Hub",
      body,
      verb: "Look it up",
      action: async () => {},
    });
    if (isGiven) go(href("data", { file: id.value.trim() }));
  });
}
