import { h, newId } from "../lib/dom.js";
import { button, form, submitButton } from "./controls.js";
import { errorSlot } from "./feedback.js";

/** @import { Child } from "../lib/dom.js" */

/**
 * Asks before `action`, and stays open with the reason if that fails.
 * @param {object} options
 * @param {string} options.title
 * @param {Child[]} options.body
 * @param {string} options.verb
 * @param {boolean} [options.isDangerous]
 * @param {(closed: AbortSignal) => Promise<unknown>} options.action One that has to wait must give up when closed.
 * @returns {Promise<boolean>} Whether the action was taken.
 */
export function confirmAction({ title, body, verb, isDangerous, action }) {
  const titleId = newId();
  const dialog = h("dialog", { "aria-labelledby": titleId });
  const error = errorSlot();
  const cancel = button("Cancel", () => dialog.close());
  const confirm = submitButton(verb);
  confirm.classList.toggle("danger", Boolean(isDangerous));
  const closed = new AbortController();
  const submit = () => action(closed.signal).then(() => dialog.close("done"), error.show);
  const content = [h("h2", { id: titleId }, title), ...body, error.element, h("div", "row end", cancel, confirm)];
  dialog.append(form({ class: "stack" }, submit, content));
  document.body.append(dialog);
  dialog.showModal();
  const leave = () => dialog.close();
  addEventListener("hashchange", leave);
  dialog.querySelector("input")?.select();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      closed.abort();
      removeEventListener("hashchange", leave);
      dialog.remove();
      resolve(dialog.returnValue === "done");
    });
  });
}
