// The charts of one run, or of several laid over each other.
import { arrange, h, viewsByKey } from "../lib/dom.js";
import { figure, heading, percent, whole } from "../lib/format.js";
import { lineChart } from "./line-chart.js";
import { isRewarded } from "./run-status.js";

/** @import { Metrics, RunDetails } from "../lib/types.js" */
/** @import { Look, Series } from "./line-chart.js" */
/** @typedef {{run: RunDetails, colour: number, metrics: Metrics}} Source */

const MIB = 2 ** 20;
const STORE = "shardtune.smoothing";

/** @type {(title: string, hint: string, write?: Look["write"]) => Look} */
const fromZero = (title, hint, write = figure) => ({ title, hint, write, startsAtZero: true });

/**
 * Those of runs that sample.
 * @type {Record<string, Look>}
 */
const SAMPLING_LOOKS = {
  "train/reward": { title: "Reward", hint: "The mean of a step’s completions", write: figure },
  "validation/reward": { title: "Validation reward", hint: "On held-out prompts", write: figure },
  "train/no_signal": fromZero("Groups with no signal", "All rewards are equal", percent),
  "train/completion_tokens": fromZero("Completion length", "Mean tokens"),
  "train/cut_off": fromZero("Completions cut off", "At the limit of tokens", percent),
  "train/entropy": fromZero("Entropy", "Nats for a sampled token"),
  "train/reward_std": fromZero("Spread of rewards", "Standard deviation"),
  "train/kl": fromZero("KL divergence", "From the reference model"),
  "train/clipped": fromZero("Clipped tokens", "Their ratio left its range", percent),
};

/** @type {Record<string, Look>} */
const LOOKS = {
  "train/loss": { title: "Training loss", hint: "The error on training samples", write: figure },
  "validation/loss": { title: "Validation loss", hint: "The error on held-out samples", write: figure },
  "train/lr": { title: "Learning rate", hint: "How far each step goes", write: figure, startsAtZero: true },
  "train/grad_norm": { title: "Gradient norm", hint: "How hard the samples pull", write: figure, startsAtZero: true },
  "train/tokens_per_second": {
    title: "Speed",
    hint: "Tokens a second",
    write: (n) => `${whole(n)} tokens/s`,
    startsAtZero: true,
  },
  "memory/peak_bytes": { title: "Memory", hint: "MiB", write: (mib) => `${whole(mib)} MiB`, startsAtZero: true },
};

/**
 * A column's own name may have a slash, as in train/rewards/number.
 * @param {string} id
 */
const partsOf = (id) => /** @type {[keyof Metrics, string]} */ (id.split(/\/(.*)/s, 2));

/**
 * @param {string} id
 * @returns {Look}
 */
function lookOf(id) {
  const known = LOOKS[id] ?? SAMPLING_LOOKS[id];
  if (known) return known;
  const [group, column] = partsOf(id);
  const title = heading(column.replace(/^logged\//, ""));
  if (group === "train") return { title, hint: "On training samples", write: figure };
  const hint = "On held-out samples";
  if (!(`train/${column}` in SAMPLING_LOOKS || column.includes("/"))) return { title, hint, write: figure };
  const twin = lookOf(`train/${column}`);
  return { ...twin, title: `${twin.title}, held out`, hint: "" };
}

/**
 * The charts to show, the most telling first.
 * @param {Source[]} sources
 */
function chartsOf(sources) {
  const idsIn = (/** @type {keyof Metrics} */ group) =>
    sources.flatMap(({ metrics }) => Object.keys(metrics[group]).map((column) => `${group}/${column}`));
  const logged = new Set([...idsIn("train"), ...idsIn("validation")]);
  const named = [...logged].filter((id) => partsOf(id)[1].includes("/"));
  const rewards = named.map((id) => partsOf(id)[1]).filter((column) => column.startsWith("rewards/"));
  const rewarded = sources.filter(({ run }) => isRewarded(run));
  const ids = new Set([
    ...(rewarded.length > 0 ? ["train/reward", "validation/reward"] : []),
    ...(rewarded.length < sources.length ? ["train/loss", "validation/loss"] : []),
    ...Object.keys(SAMPLING_LOOKS).filter((id) => logged.has(id)),
    ...named,
    ...Object.keys(LOOKS).filter((id) => id !== "validation/loss"),
    ...idsIn("validation").filter((id) => !["validation/step", "validation/loss"].includes(id)),
  ]);
  // The only reward's chart would repeat that of the total.
  return [...ids].filter((id) => new Set(rewards).size > 1 || !rewards.includes(partsOf(id)[1]));
}

/**
 * @param {string} id
 * @param {Source} source
 * @param {boolean} isAlone Whether it is the only run, which leaves room for more detail.
 * @returns {Series[]}
 */
function seriesOf(id, { run: { name }, colour, metrics }, isAlone) {
  const [group, column] = partsOf(id);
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

/**
 * Where each chart's curves end: its title, and a text for each run. A chart with no curve is left out.
 * @param {Source[]} sources
 * @param {(id: string, run: RunDetails) => number | null | undefined} exactly The value, where the last point is not it.
 */
export function lastValues(sources, exactly) {
  return chartsOf(sources).flatMap((id) => {
    const { title, write } = lookOf(id);
    const values = sources.map(
      (source) => exactly(id, source.run) ?? seriesOf(id, source, false)[0].values.findLast((value) => value !== null),
    );
    const texts = values.map((value) => (typeof value === "number" ? write(value) : figure(null)));
    return values.some((value) => typeof value === "number") ? [[title, ...texts]] : [];
  });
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
   * @param {{isAlone: boolean, absence: (id: string) => string, more?: HTMLElement[]}} options
   */
  function update(sources, { isAlone, absence, more = [] }) {
    const lastStep = Math.max(0, ...sources.map(({ metrics }) => metrics.train.step.at(-1) ?? 0));
    const ids = chartsOf(sources);
    const charts = ids.map((id) => chartOf(id).element);
    arrange(element, [...charts, ...more]);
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
