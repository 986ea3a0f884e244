import { h } from "../../lib/dom.js";
import { href } from "../../lib/router.js";
import { icon } from "../../ui/icon.js";

const STEPS = [
  ["Add your examples", "A CSV of prompts and answers is enough. You see exactly which words the model will learn."],
  ["Train", "Pick a model and start. You know beforehand whether it fits in memory, and can watch it learn."],
  ["Chat and publish", "Talk to the model before and after, side by side. Then download it or push it to the Hub."],
];

export function welcome() {
  const steps = STEPS.map(([title, text]) => h("li", "", h("h3", "", title), h("p", "muted", text)));
  return h(
    "section",
    "card welcome",
    h("h2", "", "Teach a model with your own examples"),
    h("p", "muted", "There are no runs yet. The first takes three steps, and no code."),
    h("ol", "", steps),
    h("a", { class: "button primary", href: href("data") }, "Add your data", icon("right")),
  );
}
