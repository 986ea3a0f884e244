// Pop-up menus, and text fields with a menu of suggestions.
import { h, set } from "../lib/dom.js";
import { iconButton } from "./controls.js";
import { toastError } from "./feedback.js";

/** @import { IconName } from "./icon.js" */
/** @typedef {{label: string, detail?: string, isDangerous?: boolean, action: () => unknown}} MenuItem */

const MARGIN = 8;

/**
 * Under the opener's right end, or above it if there is no room.
 * @param {HTMLElement} menu
 * @param {HTMLElement} opener
 */
function place(menu, opener) {
  const { top, bottom, right } = opener.getBoundingClientRect();
  const fitsBelow = bottom + menu.offsetHeight + MARGIN < innerHeight || top < menu.offsetHeight + MARGIN;
  menu.style.top = `${scrollY + (fitsBelow ? bottom + 4 : top - menu.offsetHeight - 4)}px`;
  menu.style.left = `${Math.max(MARGIN, right - menu.offsetWidth)}px`;
}

/**
 * @param {HTMLElement} opener
 * @param {MenuItem[]} items
 */
function openMenu(opener, items) {
  function close() {
    menu.hidePopover();
    opener.focus({ preventScroll: true });
  }
  const buttons = items.map(({ label, detail, isDangerous, action }) => {
    async function onclick() {
      close();
      await Promise.resolve(action()).catch(toastError);
    }
    const attributes = { type: "button", role: "menuitem", tabindex: -1, class: isDangerous && "danger", onclick };
    return h("button", attributes, h("span", "", label), detail && h("span", "muted", detail));
  });
  /** @param {KeyboardEvent} event */
  function onkeydown(event) {
    const at = buttons.indexOf(/** @type {HTMLButtonElement} */ (event.target));
    const to = { ArrowDown: (at + 1) % buttons.length, ArrowUp: at - 1, Home: 0, End: -1 }[event.key];
    if (event.key === "Tab" || event.key === "Escape") close();
    if (to === undefined) return;
    event.preventDefault();
    buttons.at(to)?.focus();
  }
  const menu = h("div", { class: "menu", role: "menu", popover: "auto", onkeydown }, buttons);
  menu.addEventListener("toggle", ({ newState }) => {
    set(opener, { "aria-expanded": String(newState === "open") });
    if (newState === "closed") menu.remove();
  });
  document.body.append(menu);
  menu.showPopover();
  place(menu, opener);
  buttons[0].focus({ preventScroll: true });
}

/**
 * @param {IconName} picture
 * @param {string} label
 * @param {() => MenuItem[]} items
 */
export function menuButton(picture, label, items) {
  // A press outside the menu closes it before the click arrives, which must not open it again.
  let wasOpen = false;
  const element = iconButton(picture, label, () => {
    if (!wasOpen) openMenu(element, items());
    wasOpen = false;
  });
  element.addEventListener("pointerdown", () => {
    wasOpen = element.ariaExpanded === "true";
  });
  set(element, { "aria-haspopup": "menu", "aria-expanded": "false" });
  return element;
}

/** @typedef {{value: string, detail: string}} Suggestion */

/**
 * @param {HTMLInputElement} input
 * @param {string} label
 * @param {Suggestion[]} suggestions
 */
export function withSuggestions(input, label, suggestions) {
  const items = suggestions.map(({ value, detail }) => ({
    label: value,
    detail,
    action() {
      input.value = value;
      input.dispatchEvent(new Event("change", { bubbles: true }));
    },
  }));
  return items.length === 0
    ? input
    : h(
        "div",
        "suggesting",
        input,
        menuButton("down", label, () => items),
      );
}
