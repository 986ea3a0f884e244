import { h, newId } from "../lib/dom.js";
import { button, form, submitButton } from "./controls.js";
import { errorSlot } from "./feedback.js";

/** @import { Child } from "../lib/dom.js" */

/**
 * Asks before `action`, and stays open with the reason if that fails.
 * @param {{title: string, body: Child[], verb: string, isDangerous?: boolean, action: () => Promise<unknown>}} options
 * @returns {Promise<boolean>} Whether the action was taken.
 */
export function confirmAction({ title, body, verb, isDangerous, action }) {
  const titleId = newId();
  const dialog = h("dialog", { "aria-labelledby": titleId });
  const error = errorSlot();
  const cancel = button("Cancel", () => dialog.close());
  const confirm = submitButton(verb);
  confirm.classList.toggle("danger", Boolean(isDangerous));
  const submit = () => action().then(() => dialog.close("done"), error.show);
  const content = [h("h2", { id: titleId }, title), ...body, error.element, h("div", "row end", cancel, confirm)];
  dialog.append(form({ class: "stack" }, submit, content));
  document.body.append(dialog);
  dialog.showModal();
  const leave = () => dialog.close();
  addEventListener("hashchange", leave);
  dialog.querySelector("input")?.select();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      removeEventListener("hashchange", leave);
      dialog.remove();
      resolve(dialog.returnValue === "done");
    });
  });
}
