// The field of one recipe key. With several values it is a dimension of the grid.
import { fill, h, newId, set } from "../../lib/dom.js";
import { iconButton, optionsOf } from "../../ui/controls.js";
import { manualLink } from "../../ui/manual-link.js";
import { withSuggestions } from "../../ui/menu.js";

/** @import { Key } from "../../lib/types.js" */
/** @import { Suggestion } from "../../ui/menu.js" */

/**
 * @typedef {object} Options
 * @property {string[]} values
 * @property {(values: string[]) => void} onChange
 * @property {Suggestion[]} [suggestions] Its values name things, so half-typed ones are not passed on.
 * @property {boolean} [isSingle] For the fields that are no recipe keys.
 * @property {Node} [extra] Follows the help.
 */

/** A field of one line would drop a line break. The keys that can hold one also take it in this form. */
const onOneLine = (/** @type {string} */ text) => text.replaceAll("\n", "\\n").replaceAll("\r", "\\r");

const isChosen = (/** @type {Key} */ key) => key.type === "choice" || key.type === "boolean";

/**
 * @param {Key} key
 * @param {string} value
 * @param {string} placeholder
 */
function controlFor(key, value, placeholder) {
  if (isChosen(key)) {
    const choices = key.type === "boolean" ? ["true", "false"] : key.choices;
    return h("select", "", optionsOf([...new Set([...choices, value || key.default])], value || key.default));
  }
  const inputmode = key.type === "integer" && key.choices.length === 0 ? "numeric" : null;
  const spelling = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };
  return h("input", { value: onOneLine(value), placeholder, inputmode, title: key.accepts, ...spelling });
}

/**
 * @param {string} place In the manual, as in "adapters#qlora".
 * @param {string} title
 */
export function explanation(place, title) {
  const [page, anchor = ""] = place.split("#");
  const link = manualLink(page, anchor, "?");
  set(link, { class: "explanation", "aria-label": `Manual: ${title}`, title: "Read about it in the manual" });
  return link;
}

/**
 * @param {Key} key
 * @param {Options} options
 */
export function settingField(key, { values: given, onChange, suggestions, isSingle, extra }) {
  const values = given.length > 0 ? [...given] : [""];
  const title = key.label || key.name;
  const [id, helpId, errorId] = [newId(), newId(), newId()];
  const inputs = h("div", "values");
  const error = h("p", { class: "error", id: errorId });
  const controls = () => /** @type {HTMLElement[]} */ ([...inputs.querySelectorAll("input, select")]);
  const isSet = () => values.length > 1 || !["", key.default].includes(values[0]);

  function changed() {
    element.classList.toggle("changed", isSet());
    // In a grid the default is a value like any other, but a field that was added and left empty is none.
    const meant = values.filter((value, i) => value || i === 0 || isChosen(key));
    onChange(isSet() ? meant.map((value) => value || key.default) : []);
  }

  /**
   * @param {string} value
   * @param {number} i
   */
  function valueRow(value, i) {
    const control = controlFor(key, value, i === 0 ? key.default : "Another value");
    function take() {
      if (values[i] === control.value) return;
      values[i] = control.value;
      changed();
    }
    const naming = i === 0 ? { id } : { "aria-label": `${title}, value ${i + 1}` };
    set(control, { ...naming, name: key.name, "aria-describedby": `${errorId} ${helpId}`, onchange: take });
    if (!suggestions && key.type !== "text") control.addEventListener("input", take);
    const offered = suggestions ?? (key.type === "text" && key.choices.length > 2 ? key.choices.map(plain) : []);
    const shown =
      control instanceof HTMLInputElement ? withSuggestions(control, `Suggestions for ${title}`, offered) : control;
    const remove = iconButton("close", `Remove value ${i + 1} of ${title}`, () => edit(() => values.splice(i, 1)));
    return h("div", "", shown, values.length > 1 && remove);
  }

  /** @param {() => unknown} change */
  function edit(change) {
    change();
    fill(inputs, values.map(valueRow));
    controls().at(-1)?.focus();
    changed();
  }

  const add = !isSingle && iconButton("plus", `Try another value of ${title}`, () => edit(() => values.push("")));
  const label = h("label", { for: id }, title);
  const element = h(
    "div",
    "field setting",
    h("div", "setting-head", label, !isSingle && h("code", "", key.name), key.manual && explanation(key.manual, title)),
    h("div", "setting-body", inputs, add),
    error,
    h("p", { class: "help", id: helpId }, key.help, extra && [" ", extra]),
  );
  element.classList.toggle("changed", isSet());
  fill(inputs, values.map(valueRow));

  /**
   * @param {string} message Empty for none.
   * @param {Node | false} [remedy] Follows it.
   */
  function showError(message, remedy) {
    if (!message || !error.textContent.startsWith(message)) fill(error, message, message && remedy);
    for (const control of controls()) set(control, { "aria-invalid": message ? "true" : null });
  }

  /** @param {string[]} now Values that were not given through this field. */
  function show(now) {
    values.splice(0, values.length, ...(now.length > 0 ? now : [""]));
    fill(inputs, values.map(valueRow));
    element.classList.toggle("changed", isSet());
  }
  return { key, element, isSet, showError, show, focus: () => controls()[0].focus() };
}

/** @param {string} value */
const plain = (value) => ({ value, detail: "" });

/** @typedef {ReturnType<typeof settingField>} SettingField */
