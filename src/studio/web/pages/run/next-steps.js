// What there is to do with a finished run.
import { h } from "../../lib/dom.js";
import { href } from "../../lib/router.js";
import { button } from "../../ui/controls.js";
import { trainFurther } from "../../ui/run-actions.js";

/** @import { Run } from "../../lib/types.js" */

/** @type {{tab: string, label: string, hint: string, needsText?: boolean}[]} */
const STEPS = [
  { tab: "chat", label: "Chat side by side", hint: "With its base, or with another run", needsText: true },
  { tab: "label", label: "Label a file", hint: "Have it answer every row of a file" },
  { tab: "export", label: "Download or publish", hint: "For Ollama, llama.cpp, transformers or the Hub" },
  { tab: "serve", label: "Use it from a program", hint: "Over OpenAI’s API" },
];

/** On a phone the tab that opens would be out of sight. */
function showTabs() {
  const tabs = document.querySelector(".tab-bar");
  if (tabs && tabs.getBoundingClientRect().bottom > 0.6 * innerHeight) tabs.scrollIntoView();
}

/** @param {string} id */
export function nextSteps(id) {
  const further = button("Train further", () => trainFurther(id), "small");
  further.title = "A new run that starts from what this one has learnt";
  const links = STEPS.map(({ tab, label, hint }) =>
    h("a", { class: "button small", href: href(`runs/${id}/${tab}`), title: hint, onclick: showTabs }, label),
  );
  const title = h("span", "muted", "What next?");
  const element = h("nav", { class: "row next-steps", "aria-label": "Next steps" }, title, links, further);
  /** @param {Run} run */
  function update(run) {
    element.hidden = run.status !== "finished";
    for (const [i, { needsText }] of STEPS.entries()) links[i].hidden = Boolean(needsText) && !run.can_chat;
  }
  return { element, update };
}
