// Every rank's memory, and the use of its GPU.
import { fill, h, ifChanged } from "../../lib/dom.js";
import { bytes, whole } from "../../lib/format.js";
import { card, liveTable } from "../../ui/blocks.js";
import { lineChart } from "../../ui/line-chart.js";

/** @import { RankUsage } from "../../lib/types.js" */
/** @import { Look, Series } from "../../ui/line-chart.js" */
/** @typedef {"peak_bytes" | "gpu_bytes" | "gpu_busy"} Column */

const MOST_LINES = 8;
const inMib = { hint: "MiB", write: (/** @type {number | null} */ mib) => `${whole(mib)} MiB`, startsAtZero: true };

/** @type {{column: Column, unit: number, look: Look, heading: string, cell: (value: number | null) => string}[]} */
const MEASURES = [
  {
    column: "peak_bytes",
    unit: 2 ** 20,
    look: { ...inMib, title: "Memory of each rank" },
    heading: "Peak memory",
    cell: bytes,
  },
  { column: "gpu_bytes", unit: 2 ** 20, look: { ...inMib, title: "GPU memory" }, heading: "GPU memory", cell: bytes },
  {
    column: "gpu_busy",
    unit: 0.01,
    look: { title: "GPU use", hint: "% of the time at work", write: (share) => `${whole(share)}%`, startsAtZero: true },
    heading: "GPU use",
    cell: (share) => (share === null ? whole(null) : `${whole(100 * share)}%`),
  },
];

/** @param {RankUsage} usage */
const nameOf = ({ replica, rank }) => (replica ? `${replica}, rank ${rank}` : `Rank ${rank}`);

/** @type {(usage: RankUsage, column: Column) => number | null} */
const newest = (usage, column) => usage[column]?.findLast((value) => value !== null) ?? null;

/**
 * With more ranks than colours, only the highest and the lowest are drawn.
 * @param {RankUsage[]} ranks
 * @param {(typeof MEASURES)[number]} measure
 * @returns {Series[]}
 */
function seriesOf(ranks, { column, unit }) {
  const sorted = ranks.toSorted((a, b) => (newest(b, column) ?? 0) - (newest(a, column) ?? 0));
  const drawn = ranks.length > MOST_LINES ? [sorted[0], sorted[sorted.length - 1]] : ranks;
  return drawn.map((usage, colour) => ({
    name: nameOf(usage),
    colour,
    steps: usage.step,
    values: (usage[column] ?? []).map((value) => value && value / unit),
  }));
}

export function usageCharts() {
  const charts = MEASURES.map(({ look }) => lineChart(look));
  for (const { element } of charts) element.classList.add("of-ranks");
  const table = liveTable("Memory and use of each rank");
  const about = h("p", "muted", "A rank is one of the processes that share the work. These are the newest figures.");
  const element = h("div", "contents");
  const ranksCard = card("Ranks", about, table.element);
  const showTable = ifChanged(table.update);
  const showCard = ifChanged((/** @type {boolean} */ isShown) => fill(element, isShown && ranksCard));

  /**
   * @param {RankUsage[]} ranks
   * @param {number} lastStep
   * @returns {HTMLElement[]} The charts that have something to add.
   */
  function update(ranks, lastStep) {
    const logged = MEASURES.filter(({ column }) => ranks.some((usage) => column in usage));
    showCard(ranks.length > 1);
    showTable(
      ["Rank", ...logged.map(({ heading }) => heading)],
      ranks.map((usage) => [nameOf(usage), ...logged.map(({ column, cell }) => cell(newest(usage, column)))]),
    );
    // A single rank's memory has a chart already.
    return logged
      .filter(({ column }) => ranks.length > 1 || column !== "peak_bytes")
      .map((measure) => {
        const chart = charts[MEASURES.indexOf(measure)];
        chart.update({ all: seriesOf(ranks, measure), lastStep, smoothing: 0, absence: "", hasLegend: true });
        return chart.element;
      });
  }
  return { element, update };
}
