// What a command said: its warnings in plain sight, and the rest folded away.
import { fill, h } from "../../lib/dom.js";
import { sentence } from "../../lib/format.js";
import { notice } from "../../ui/feedback.js";

const WARNING = "warning: ";
const isWarning = (/** @type {string} */ message) => message.startsWith(WARNING);

/** @param {string[]} messages */
export function warningsIn(messages) {
  return messages.filter(isWarning).map((message) => notice("warning", sentence(message.slice(WARNING.length))));
}

/** @param {string} title */
export function foldedNotes(title) {
  const list = h("div", "stack");
  const element = h("details", { class: "notes help", hidden: true }, h("summary", "", title), list);
  /** @param {string[]} messages */
  function update(messages) {
    const notes = messages.filter((message) => !isWarning(message)).map((message) => h("p", "", sentence(message)));
    fill(list, notes);
    element.hidden = notes.length === 0;
  }
  return { element, update };
}
