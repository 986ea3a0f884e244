// What the engine made of a file: counts, lengths, problems and samples.
import { h } from "../../lib/dom.js";
import { counted, sentence, whole } from "../../lib/format.js";
import { definitions } from "../../ui/blocks.js";
import { notice } from "../../ui/feedback.js";

/** @import { DataReport, Sample, SetSummary } from "../../lib/types.js" */

const SIDES = new Map([
  ["chosen", "better answer"],
  ["rejected", "worse answer"],
]);

/** @param {SetSummary["lengths"]} bins */
function histogram(bins) {
  const most = Math.max(...bins.map(({ count }) => count));
  const columns = bins.map(({ from, to, count }) => {
    const bar = h("div", "bar", h("span", "", count > 0 && whole(count)));
    bar.style.height = count > 0 ? `max(2px, ${(100 * count) / most}%)` : "0";
    const text = `${counted(count, "sample")} of ${whole(from)} to ${whole(to)} tokens`;
    return h("li", { title: text, "aria-label": text }, h("div", "", bar), h("span", "", `≤${to}`));
  });
  return h("figure", "histogram", h("figcaption", "help", "Samples by length in tokens"), h("ol", "", columns));
}

/** @param {DataReport} report */
export function summaryView({ train, problems }) {
  const counts = definitions("stats", [
    ["Samples", whole(train.samples)],
    ["Tokens", whole(train.tokens)],
    ["Trained tokens", whole(train.trained_tokens)],
    ["Longest", counted(train.longest, "token")],
  ]);
  // The check of the rows tells of those that are shared, with examples.
  const found = problems.filter(({ kind }) => kind !== "shared").map(({ text }) => notice("warning", sentence(text)));
  return [
    h("div", "data-summary", counts, histogram(train.lengths)),
    ...(found.length > 0 ? found : [notice("good", "No row is cut or skipped.")]),
  ];
}

/** @param {Sample} sample */
export function sampleView({ index, side, label, expected, tokens, trained_tokens, parts }) {
  const title = `Sample ${whole(index + 1)}${side ? `, ${SIDES.get(side)}` : ""}`;
  const learnt = label === null ? `${whole(trained_tokens)} trained` : ["label ", h("mark", "", String(label))];
  const text = parts.map((part) => (part.trained ? h("mark", "", part.text) : part.text));
  const header = h("header", "", h("h3", "", title), h("span", "help", `${counted(tokens, "token")}, `, learnt));
  return h(
    "article",
    "sample",
    header,
    h("pre", "", text),
    expected && h("pre", "", h("strong", "", "Expected: "), expected),
  );
}
