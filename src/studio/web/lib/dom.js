// Builds and updates elements. Strings only ever become text nodes or attribute values, never markup.

/** @typedef {Node | string | number | false | null | undefined} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) => unknown)>} Attributes */

/** @param {(Child | Child[])[]} children */
function nodesOf(children) {
  return children
    .flat()
    .filter((child) => child !== false && child !== null && child !== undefined && child !== "")
    .map((child) => (child instanceof Node ? child : String(child)));
}

/**
 * A function is a listener, as in `onclick`. False and null remove the attribute.
 * @param {Element} element
 * @param {Attributes} attributes
 */
export function set(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
    else if (value === false || value === null || value === undefined) element.removeAttribute(name);
    else {
      const text = value === true ? "" : String(value);
      if (element.getAttribute(name) !== text) element.setAttribute(name, text);
    }
  }
}

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes | string} attributes
 * @param {(Child | Child[])[]} children
 */
function build(element, attributes, children) {
  set(element, typeof attributes === "string" ? { class: attributes || null } : attributes);
  element.append(...nodesOf(children));
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes | string} attributes A string is the class.
 * @param {(Child | Child[])[]} children
 */
export function h(tag, attributes = {}, ...children) {
  return build(document.createElement(tag), attributes, children);
}

/**
 * @template {keyof SVGElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes | string} attributes
 * @param {(Child | Child[])[]} children
 */
export function svg(tag, attributes = {}, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * @param {Element} element
 * @param {(Child | Child[])[]} children
 */
export function fill(element, ...children) {
  element.replaceChildren(...nodesOf(children));
}

/**
 * Leaves unchanged text alone, so that a selection in it survives polling.
 * @param {Element} element
 * @param {string} text
 */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

let lastId = 0;
export const newId = () => `element-${++lastId}`;

/**
 * Skips `render` when it is given the same data as the last time.
 * @template {unknown[]} Data
 * @param {(...data: Data) => void} render
 * @returns {(...data: Data) => void}
 */
export function ifChanged(render) {
  let shown = "";
  return (...data) => {
    const text = JSON.stringify(data);
    if (text === shown) return;
    shown = text;
    render(...data);
  };
}

/**
 * Makes `children` the children of `parent`, moving as few as it can and keeping the focus.
 * @param {Element} parent
 * @param {Element[]} children
 */
export function arrange(parent, children) {
  const focused = document.activeElement;
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = child.nextElementSibling;
    else parent.insertBefore(child, next);
  }
  if (focused !== document.activeElement && focused instanceof HTMLElement) focused.focus({ preventScroll: true });
}

/**
 * Makes one view for each key, and then keeps giving that one.
 * @template View
 * @param {(key: string) => View} make
 */
export function viewsByKey(make) {
  /** @type {Map<string, View>} */
  const views = new Map();
  return (/** @type {string} */ key) => {
    const view = views.get(key) ?? make(key);
    views.set(key, view);
    return view;
  };
}

/**
 * The address, if it is safe to link to.
 * @param {string | null} address
 */
export function webAddress(address) {
  const url = address === null ? null : URL.parse(address, location.href);
  return url && ["http:", "https:"].includes(url.protocol) ? url.href : null;
}
