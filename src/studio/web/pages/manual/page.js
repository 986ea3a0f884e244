// The manual. The build has turned its Markdown into HTML, so this only makes the links and headings work here.
import { get } from "../../lib/api.js";
import { h, set, webAddress } from "../../lib/dom.js";
import { href } from "../../lib/router.js";
import { card, pageHeader } from "../../ui/blocks.js";
import { manualAddress } from "../../ui/manual-link.js";

/** @import { PageMaker } from "../../lib/router.js" */

const FOR_A_START = ["studio", "data", "models", "objectives", "adapters", "report"];

/** As GitHub spells it. */
const anchorOf = (/** @type {Element} */ heading) =>
  heading.textContent
    .toLowerCase()
    .replace(/[^\p{L}\p{N}_\- ]/gu, "")
    .replaceAll(" ", "-");

/**
 * @param {HTMLAnchorElement} link
 * @param {string} page
 */
function relink(link, page) {
  const target = link.getAttribute("href") ?? "";
  const [isInManual, other = page, anchor = ""] = /^(?:([\w-]+)\.md)?(?:#(.*))?$/.exec(target) ?? [];
  if (isInManual) link.href = manualAddress(other, anchor);
  else if (target.includes("://") && webAddress(target)) set(link, { target: "_blank", rel: "noreferrer" });
  else link.replaceWith(...link.childNodes); // A file of the source tree.
}

/**
 * @param {string} page
 * @param {string} html
 */
function articleOf(page, html) {
  const { body } = new DOMParser().parseFromString(html, "text/html");
  // The pictures show the studio itself.
  for (const picture of body.querySelectorAll("img")) picture.remove();
  for (const link of body.querySelectorAll("a")) relink(link, page);
  for (const block of body.querySelectorAll("pre")) block.tabIndex = 0;
  const article = h("article", "card manual", ...body.childNodes);
  for (const table of article.querySelectorAll("table")) {
    const frame = h("div", { class: "table-frame", tabindex: 0 });
    table.replaceWith(frame);
    frame.append(table);
  }
  return article;
}

/** @param {AbortSignal} signal */
async function contents(signal) {
  /** @type {{pages: {name: string, title: string}[]}} */
  const { pages } = await get("/api/manual", signal);
  /** @param {typeof pages} some */
  const list = (some) =>
    h(
      "ul",
      "manual-pages",
      ...some.map(({ name, title }) => h("li", "", h("a", { href: manualAddress(name, "") }, title))),
    );
  const first = FOR_A_START.flatMap((name) => pages.filter((page) => page.name === name));
  const all = pages.toSorted((a, b) => a.title.localeCompare(b.title));
  const header = pageHeader("Manual", "It is part of the program, so it describes this very version.");
  return h("div", "stack", header, card("For a start", list(first)), card("All pages", list(all)));
}

/** @type {PageMaker} */
export async function manualPage({ route, signal }) {
  const [, page] = route.path;
  if (!page) return { element: await contents(signal) };
  const { html } = await get(`/api/manual/${encodeURIComponent(page)}`, signal);
  const article = articleOf(page, html);
  const headings = /** @type {HTMLElement[]} */ ([...article.querySelectorAll("h1, h2, h3, h4")]);
  const links = headings
    .filter(({ localName }) => localName === "h2")
    .map((heading) => h("a", { href: manualAddress(page, anchorOf(heading)) }, heading.textContent));
  const back = h("a", { href: href("manual") }, h("strong", "", "All pages"));
  return {
    element: h("div", "manual-layout", h("nav", { "aria-label": "Contents" }, back, links), article),
    show({ query }) {
      const heading = headings.find((each) => anchorOf(each) === query.get("at"));
      if (!heading) return scrollTo(0, 0);
      heading.tabIndex = -1;
      heading.focus({ preventScroll: true });
      heading.scrollIntoView();
    },
  };
}
