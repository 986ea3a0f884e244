import { get, send } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { draftOf, FIRST_SETTINGS, saveDraft, withSample } from "../../lib/draft.js";
import { go, href } from "../../lib/router.js";
import { button } from "../../ui/controls.js";
import { icon } from "../../ui/icon.js";
import { manualLink } from "../../ui/manual-link.js";

const STEPS = [
  ["Bring examples", "A table of prompts and answers is enough. A sample is ready if you have none at hand."],
  ["Train", "Pick a model and start. You know beforehand how long it takes, and can watch it learn."],
  ["See if it is better", "A report shows its answers before and after. Then chat with it, or take it with you."],
];

/** Leaves only Start to press. */
async function trySample() {
  const { samples } = await get("/api/samples");
  const { settings } = await send("POST", `/api/samples/${encodeURIComponent(samples[0].name)}`, {});
  saveDraft(withSample(draftOf(FIRST_SETTINGS), settings));
  go(href("new"));
}

export function welcome() {
  const steps = STEPS.map(([title, text]) => h("li", "", h("h3", "", title), h("p", "muted", text)));
  const sample = button(["Try it on a sample", icon("right")], trySample, "primary");
  const own = h("a", { class: "button", href: href("data") }, "Add your data");
  const note = "The sample trains a small model in a few minutes, after a download of about 260 MiB. ";
  return h(
    "section",
    "card welcome",
    h("h2", "", "Teach a model with your own examples"),
    h("p", "muted", "There are no runs yet. The first takes three steps, and no code."),
    h("ol", "", steps),
    h("div", "row", sample, own),
    h("p", "help", note, manualLink("studio", "", "How the studio works")),
  );
}
