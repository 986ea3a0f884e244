// A choice among a few options that have names, as radio buttons.
import { h, newId } from "../../lib/dom.js";
import { explanation } from "./setting-field.js";

/** @import { Option } from "../../lib/tasks.js" */

/**
 * @param {string} title
 * @param {string} manual Where the manual explains them.
 * @param {Option[]} options
 * @param {(id: string) => void} onChoose
 */
export function optionGroup(title, manual, options, onChoose) {
  const [name, titleId] = [newId(), newId()];
  const choices = options.map(({ id, title: label, text }) => {
    const [labelId, textId] = [newId(), newId()];
    const naming = { "aria-labelledby": labelId, "aria-describedby": textId };
    const input = h("input", { type: "radio", name, value: id, onchange: () => onChoose(id), ...naming });
    const words = [h("strong", { id: labelId }, label), h("span", { class: "help", id: textId }, text)];
    return { input, element: h("label", "option", input, words) };
  });
  const head = h("div", "setting-head", h("span", { id: titleId }, title), explanation(manual, title));
  const list = h("div", "options", ...choices.map(({ element }) => element));

  /** @param {string} chosen Empty for none. */
  function show(chosen) {
    for (const { input } of choices) input.checked = input.value === chosen;
  }
  return { element: h("div", { class: "field", role: "radiogroup", "aria-labelledby": titleId }, head, list), show };
}
