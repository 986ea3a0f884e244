// Duplicates, contradictions and outliers, each with its rows and what to do about them.
import { h } from "../../lib/dom.js";
import { sentence, whole } from "../../lib/format.js";
import { notice } from "../../ui/feedback.js";
import { manualLink } from "../../ui/manual-link.js";

/** @import { Finding } from "../../lib/types.js" */

const EXAMPLES_AT_FIRST = 2;

/** @param {Finding["examples"][0]["versions"][0]} version */
function versionView({ answer, note, count, places }) {
  const more = count > places.length ? ` and ${whole(count - places.length)} more` : "";
  const where = `${places.join("; ")}${more}${note ? ` (${note})` : ""}`;
  return h("li", "", h("span", "help", where), answer && h("span", "", answer));
}

/** @param {Finding["examples"][0]} example */
const exampleView = ({ prompt, versions }) =>
  h("div", "finding-example", h("p", "", prompt), h("ul", "", versions.map(versionView)));

/** @param {Finding} finding */
function findingView({ text, advice, examples }) {
  const views = examples.map(exampleView);
  const rest = views.splice(EXAMPLES_AT_FIRST);
  const more = rest.length > 0 && h("details", "", h("summary", "", `Show ${whole(rest.length)} more`), rest);
  return h("div", "finding", notice("warning", h("strong", "", sentence(text)), " ", advice), views, more);
}

/** @param {Finding[]} findings */
export function findingsView(findings) {
  if (findings.length === 0) return [notice("good", "No duplicates, contradictions or rows of odd length.")];
  const advice = "You can train as it is. To fix these rows, change them in your own copy and upload it again.";
  return [
    h("p", "muted", advice, " ", manualLink("data", "duplicates-contradictions-and-outliers", "What is checked")),
    ...findings.map(findingView),
  ];
}
