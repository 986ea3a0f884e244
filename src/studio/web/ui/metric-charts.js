// The charts of one run, or of several laid over each other.
import { arrange, h, viewsByKey } from "../lib/dom.js";
import { figure, heading, whole } from "../lib/format.js";
import { lineChart } from "./line-chart.js";

/** @import { Metrics } from "../lib/types.js" */
/** @import { Look, Series } from "./line-chart.js" */
/** @typedef {{name: string, colour: number, metrics: Metrics}} Source */

const MIB = 2 ** 20;
const STORE = "shardtune.smoothing";

/** @type {Record<string, Look>} */
const LOOKS = {
  "train/loss": { title: "Training loss", hint: "The error on training samples", write: figure },
  "validation/loss": { title: "Validation loss", hint: "The error on held-out samples", write: figure },
  "train/lr": { title: "Learning rate", hint: "How far each step goes", write: figure, startsAtZero: true },
  "train/grad_norm": { title: "Gradient norm", hint: "Before clipping", write: figure, startsAtZero: true },
  "train/tokens_per_second": { title: "Speed", hint: "Tokens a second", write: whole, startsAtZero: true },
  "memory/peak_bytes": { title: "Memory", hint: "MiB", write: (mib) => `${whole(mib)} MiB`, startsAtZero: true },
};

/** @param {string} id */
function lookOf(id) {
  return LOOKS[id] ?? { title: heading(id.split("/")[1]), hint: "On held-out samples", write: figure };
}

/**
 * @param {string} id
 * @param {Source} source
 * @param {boolean} isAlone Whether it is the only run, which leaves room for more detail.
 * @returns {Series[]}
 */
function seriesOf(id, { name, colour, metrics }, isAlone) {
  const [group, column] = /** @type {[keyof Metrics, string]} */ (id.split("/"));
  const { step: steps, [column]: values = [] } = metrics[group];
  const series = { name: isAlone ? lookOf(id).title : name, colour, steps, values };
  if (group === "memory") {
    const inMib = (/** @type {(number | null)[]} */ sizes) => sizes.map((size) => size && size / MIB);
    const peak = { ...series, name: isAlone ? "Peak" : name, values: inMib(values) };
    const planned = { name: "Planned", colour: 7, steps, values: inMib(metrics.memory.planned_bytes), isDashed: true };
    return isAlone ? [peak, planned] : [peak];
  }
  if (group === "validation") return [{ ...series, colour: isAlone ? 1 : colour }];
  const band = isAlone && column === "loss" && { low: metrics.train.loss_low, high: metrics.train.loss_high };
  return [{ ...series, ...band, isNoisy: column !== "lr" }];
}

export function metricCharts() {
  const chartOf = viewsByKey((id) => lineChart(lookOf(id)));
  const element = h("div", "charts");
  const value = localStorage.getItem(STORE) ?? "0.6";
  const slider = h("input", { type: "range", min: 0, max: 0.98, step: 0.02, value });
  let redraw = () => {};
  slider.addEventListener("input", () => {
    localStorage.setItem(STORE, slider.value);
    redraw();
  });

  /**
   * @param {Source[]} sources
   * @param {{isAlone: boolean, absence: (id: string) => string}} options
   */
  function update(sources, { isAlone, absence }) {
    const lastStep = Math.max(0, ...sources.map(({ metrics }) => metrics.train.step.at(-1) ?? 0));
    const columns = sources.flatMap(({ metrics }) => Object.keys(metrics.validation));
    const scores = columns.filter((column) => column !== "step").map((column) => `validation/${column}`);
    const ids = [...new Set([...Object.keys(LOOKS), ...scores])];
    const charts = ids.map((id) => chartOf(id).element);
    arrange(element, charts);
    redraw = () => {
      for (const id of ids) {
        const all = sources.flatMap((source) => seriesOf(id, source, isAlone));
        chartOf(id).update({
          all,
          lastStep,
          smoothing: slider.valueAsNumber,
          absence: absence(id),
          hasLegend: isAlone,
        });
      }
    };
    redraw();
  }
  return { element, smoothing: h("label", "check muted", "Smoothing", slider), update };
}
