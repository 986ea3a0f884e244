import { ApiError, messageOf } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { sentence } from "../lib/format.js";
import { href } from "../lib/router.js";

/** @import { PageMaker } from "../lib/router.js" */

/** @type {PageMaker} */
export async function missingPage({ error }) {
  const isMissing = !error || (error instanceof ApiError && error.status === 404);
  const element = h(
    "div",
    "empty",
    h("h1", "", isMissing ? "There is nothing here" : "This page cannot be shown"),
    h("p", "", error ? sentence(messageOf(error)) : "The address names no page of the studio."),
    h("div", "row", h("a", { class: "button primary", href: href("runs") }, "Go to the runs")),
  );
  return { element };
}
