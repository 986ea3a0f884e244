// Buttons and form fields.
import { h, newId, set } from "../lib/dom.js";
import { toast, toastError } from "./feedback.js";
import { icon } from "./icon.js";

/** @import { Attributes, Child } from "../lib/dom.js" */
/** @import { IconName } from "./icon.js" */

/**
 * Unlike `disabled`, this lets a button keep the focus.
 * @param {HTMLElement} element
 * @param {boolean} isEnabled
 */
export function enable(element, isEnabled) {
  set(element, { "aria-disabled": !isEnabled && "true" });
}

/**
 * Runs `action` unless the control is disabled or still at work, and shows its failure.
 * @param {HTMLElement} control
 * @param {() => unknown} action
 */
async function act(control, action) {
  if (control.ariaDisabled || control.ariaBusy) return;
  try {
    const result = action();
    if (!(result instanceof Promise)) return;
    control.ariaBusy = "true";
    await result;
  } catch (error) {
    toastError(error);
  } finally {
    control.ariaBusy = null;
  }
}

/**
 * @param {Child | Child[]} label
 * @param {() => unknown} action
 * @param {string} look Further classes, such as "primary" or "small".
 */
export function button(label, action, look = "") {
  const element = h("button", { type: "button", class: `button ${look}` }, label);
  element.addEventListener("click", () => act(element, action));
  return element;
}

/**
 * @param {IconName} name
 * @param {string} label
 * @param {() => unknown} action
 */
export function iconButton(name, label, action) {
  const element = button(icon(name), action);
  set(element, { class: "icon-button", "aria-label": label, title: label });
  return element;
}

/** @param {string} label */
export const submitButton = (label) => h("button", { type: "submit", class: "button primary" }, label);

/**
 * @param {Attributes} attributes
 * @param {() => unknown} action
 * @param {(Child | Child[])[]} children With one submit button.
 */
export function form(attributes, action, ...children) {
  const element = h("form", attributes, ...children);
  element.addEventListener("submit", (event) => {
    event.preventDefault();
    act(event.submitter ?? element, action);
  });
  return element;
}

/**
 * @param {string} address
 * @param {string} label
 */
export function downloadLink(address, label) {
  return h("a", { class: "button small", href: address, download: true }, icon("download"), label);
}

/**
 * @param {string} what
 * @param {() => string} text
 */
export function copyButton(what, text) {
  const element = iconButton("copy", `Copy ${what}`, async () => {
    // Plain HTTP to another host has no clipboard API.
    if (navigator.clipboard) await navigator.clipboard.writeText(text());
    else {
      const field = h("textarea", "visually-hidden", text());
      element.after(field);
      field.select();
      document.execCommand("copy");
      field.remove();
      element.focus();
    }
    toast(`Copied ${what}.`);
  });
  return element;
}

/**
 * @param {(string | [string, string])[]} options Values, or values with their labels.
 * @param {string} [chosen]
 */
export function optionsOf(options, chosen) {
  return options.map((option) => {
    const [value, label] = typeof option === "string" ? [option, option] : option;
    return h("option", { value, selected: value === chosen }, label);
  });
}

/**
 * @param {string} label
 * @param {HTMLElement} control An input or a select, or an element that holds one.
 * @param {Child} [help]
 */
export function field(label, control, help) {
  const input = control.querySelector("input") ?? control;
  const helpId = newId();
  set(input, { id: input.id || newId(), "aria-describedby": help ? helpId : null });
  const note = help && h("p", { class: "help", id: helpId }, help);
  return h("div", "field", h("label", { for: input.id }, label), control, note);
}

/**
 * @param {string} label
 * @param {Attributes} attributes
 */
export function checkbox(label, attributes = {}) {
  const input = h("input", { type: "checkbox", ...attributes });
  return { input, element: h("label", "check", input, label) };
}

/**
 * A hidden file input, and a button that opens it.
 * @param {Child | Child[]} label
 * @param {(file: File) => unknown} onFile
 * @param {string} [look]
 */
export function filePicker(label, onFile, look) {
  const input = h("input", { type: "file", hidden: true });
  const opener = button(label, () => input.click(), look);
  input.addEventListener("change", () => {
    const file = input.files?.[0];
    input.value = "";
    if (file) act(opener, () => onFile(file));
  });
  return [opener, input];
}
