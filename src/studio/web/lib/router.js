// Shows the page that the address's fragment names, as in #/runs/ID/log or #/data?file=PATH.
import { isAbort } from "./api.js";
import { byId, set } from "./dom.js";
import { successiveSignals } from "./pacing.js";

/** @typedef {{path: string[], query: URLSearchParams}} Route */

/**
 * @typedef {object} Page
 * @property {HTMLElement} element Has one h1.
 * @property {(route: Route) => void} [show] Takes each route within the page, starting with the first.
 */

/** @typedef {(context: {route: Route, signal: AbortSignal, error?: unknown}) => Promise<Page>} PageMaker */

/** @returns {Route} */
function currentRoute() {
  const [path, query] = location.hash.slice(1).split("?");
  const parts = path.split("/").filter(Boolean);
  return { path: parts.length > 0 ? parts : ["runs"], query: new URLSearchParams(query) };
}

/**
 * @param {string} path
 * @param {Record<string, string>} [query]
 */
export const href = (path, query) => `#/${path}${query ? `?${new URLSearchParams(query)}` : ""}`;

/** @param {string} address */
export function go(address) {
  location.hash = address;
}

/** @param {string} title */
export function setTitle(title) {
  const text = `${title} · shardtune studio`;
  if (document.title !== text) document.title = text;
}

/**
 * @param {(route: Route) => PageMaker} pageOf
 * @param {PageMaker} failedPage Shown, with the error, when a page cannot load.
 */
export function startRouter(pageOf, failedPage) {
  const main = byId("main");
  const nextSignal = successiveSignals();
  /** @type {{key: string, page: Page} | null} */
  let shown = null;

  /** @param {boolean} takesFocus */
  async function navigate(takesFocus) {
    const route = currentRoute();
    const key = route.path.slice(0, 2).join("/");
    if (shown?.key === key && shown.page.show) return shown.page.show(route);

    shown = null;
    const signal = nextSignal();
    for (const link of byId("pages").querySelectorAll("a")) {
      set(link, { "aria-current": link.hash === href(route.path[0]) && "page" });
    }
    main.inert = true;
    let page;
    try {
      page = await pageOf(route)({ route, signal });
    } catch (error) {
      if (isAbort(error)) return;
      page = await failedPage({ route, signal, error });
    }
    if (signal.aborted) return;
    shown = { key, page };
    main.inert = false;
    main.replaceChildren(page.element);
    scrollTo(0, 0);
    const heading = /** @type {HTMLElement} */ (page.element.querySelector("h1"));
    setTitle(heading.textContent);
    heading.tabIndex = -1;
    if (takesFocus) heading.focus({ preventScroll: true });
    page.show?.(route);
  }

  addEventListener("hashchange", () => navigate(true));
  navigate(false);
}
