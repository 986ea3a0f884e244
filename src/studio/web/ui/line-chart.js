// Values over steps, with a read-out that follows the pointer or the arrow keys.
import { fill, h, ifChanged, set, setText, svg } from "../lib/dom.js";
import { compact, whole } from "../lib/format.js";
import { axisOver, indexOfNearest, smoothed } from "./axis.js";

/**
 * @typedef {object} Series
 * @property {string} name
 * @property {number} colour A place in the palette.
 * @property {number[]} steps
 * @property {(number | null)[]} values Null where there is no finite value.
 * @property {(number | null)[]} [low] With `high`, the range of the values that each point averages.
 * @property {(number | null)[]} [high]
 * @property {boolean} [isNoisy] Takes smoothing.
 * @property {boolean} [isDashed]
 */

/** @typedef {{title: string, hint: string, write: (value: number | null) => string, startsAtZero?: boolean}} Look */

const MARGIN = { top: 8, right: 14, bottom: 22, left: 46 };
const COLOURS = 8;
const MOST_DOTTED_POINTS = 24;

/** @param {number} colour */
export const swatch = (colour) => h("span", `swatch colour-${colour % COLOURS}`);

/**
 * The largest tick decides how all are written.
 * @param {number} value
 * @param {number[]} ticks
 */
function tickText(value, ticks) {
  const size = Math.max(...ticks.map(Math.abs));
  if (size >= 1e4 && size < 1e15) return compact(value);
  return value !== 0 && (size < 1e-2 || size >= 1e15) ? value.toExponential() : String(value);
}

/**
 * @param {Series[]} all
 * @param {{width: number, height: number, lastStep: number, startsAtZero?: boolean}} frame
 */
function scalesFor(all, { width, height, lastStep, startsAtZero }) {
  let [least, most] = startsAtZero ? [0, 0] : [Infinity, -Infinity];
  for (const value of all.flatMap(({ values, low = [], high = [] }) => [...values, ...low, ...high])) {
    if (value !== null) [least, most] = [Math.min(least, value), Math.max(most, value)];
  }
  const end = Math.max(1, lastStep, ...all.map(({ steps }) => steps.at(-1) ?? 0));
  const [across, up] = [width - MARGIN.left - MARGIN.right, height - MARGIN.top - MARGIN.bottom];
  const vertical = axisOver(least, most, Math.max(4, Math.floor(up / 40)));
  return {
    stepTicks: axisOver(0, end, across / 60, 1).ticks.filter((tick) => tick <= end),
    valueTicks: vertical.ticks,
    x: (/** @type {number} */ step) => MARGIN.left + (across * step) / end,
    y: (/** @type {number} */ value) => MARGIN.top + (up * (vertical.high - value)) / (vertical.high - vertical.low),
    stepAt: (/** @type {number} */ x) => ((x - MARGIN.left) * end) / across,
  };
}

/** @typedef {ReturnType<typeof scalesFor>} Scales */

/**
 * @param {Scales} scales
 * @param {number} width
 * @param {number} height
 */
function drawAxes({ stepTicks, valueTicks, x, y }, width, height) {
  const lines = valueTicks.map((tick) => `M${MARGIN.left} ${Math.round(y(tick)) + 0.5}H${width - MARGIN.right}`);
  return [
    svg("path", { class: "grid", d: lines.join("") }),
    ...valueTicks.map((tick) =>
      svg("text", { class: "y", x: MARGIN.left - 8, y: y(tick) + 4 }, tickText(tick, valueTicks)),
    ),
    ...stepTicks.map((tick) => svg("text", { class: "x", x: x(tick), y: height - 4 }, tickText(tick, stepTicks))),
  ];
}

/**
 * @param {Series} series
 * @param {Scales} scales
 * @param {number} smoothing
 */
function drawSeries({ colour, steps, values, low, high, isNoisy, isDashed }, { x, y }, smoothing) {
  /** @param {(number | null)[]} column */
  const points = (column) =>
    column.flatMap((value, i) => (value === null ? [] : `${x(steps[i]).toFixed(1)},${y(value).toFixed(1)}`));
  const line = points(isNoisy ? smoothed(values, smoothing) : values);
  const isDotted = !isDashed && line.length <= (isNoisy ? 1 : MOST_DOTTED_POINTS);
  return svg(
    "g",
    `colour-${colour % COLOURS}`,
    low && high && svg("polygon", { class: "band", points: [...points(low), ...points(high).reverse()].join(" ") }),
    isNoisy && smoothing > 0 && svg("polyline", { class: "raw", points: points(values).join(" ") }),
    svg("polyline", { class: isDashed ? "line dashed" : "line", points: line.join(" ") }),
    isDotted && svg("path", { class: "dots", d: line.map((point) => `M${point}h0`).join("") }),
  );
}

/** @param {Look} look */
export function lineChart({ title, hint, write, startsAtZero }) {
  let data = { all: /** @type {Series[]} */ ([]), lastStep: 0, smoothing: 0, absence: "" };
  /** @type {Scales | null} */
  let scales = null;
  /** @type {number[]} */
  let steps = [];
  /** @type {number | null} */
  let cursor = null;

  const curves = svg("g");
  const marks = svg("g");
  const readOut = h("div", { class: "read-out", hidden: true });
  const absence = h("p", "absence");
  const legend = h("div", "legend");
  const plot = h(
    "div",
    { class: "plot", tabindex: 0, role: "slider", "aria-label": `${title} by step` },
    svg("svg", { "aria-hidden": "true" }, curves, marks),
    absence,
    readOut,
  );

  /** @param {number} step */
  function valuesAt(step) {
    return data.all.flatMap((series) => {
      const i = indexOfNearest(series.steps, step);
      // Averaged curves have different steps, so a neighbour counts if it is within a few pixels.
      const isNear = scales && Math.abs(scales.x(series.steps[i]) - scales.x(step)) < 3;
      return isNear ? { series, value: series.values[i] } : [];
    });
  }

  function drawCursor() {
    const step = cursor ?? steps.at(-1) ?? 0;
    const found = valuesAt(step);
    const spoken = found.map(({ series, value }) => `${series.name} ${write(value)}`).join(", ");
    const range = { "aria-valuemin": steps[0] ?? 0, "aria-valuemax": steps.at(-1) ?? 0, "aria-valuenow": step };
    set(plot, { ...range, "aria-valuetext": scales ? `Step ${step}: ${spoken}` : data.absence });
    readOut.hidden = cursor === null || !scales;
    if (cursor === null || !scales) return fill(marks);
    const { x, y } = scales;
    const dots = found.map(
      ({ series: { colour }, value }) =>
        value !== null && svg("circle", { class: `colour-${colour % COLOURS}`, cx: x(step), cy: y(value), r: 4 }),
    );
    const rule = `M${x(step)} ${MARGIN.top}V${plot.clientHeight - MARGIN.bottom}`;
    fill(marks, svg("path", { class: "rule", d: rule }), dots);
    const rows = found.map(({ series, value }) =>
      h("div", "", swatch(series.colour), h("span", "", series.name), h("strong", "", write(value))),
    );
    fill(readOut, h("div", "muted", `Step ${whole(step)}`), rows);
    const left = x(step) < plot.clientWidth / 2 ? x(step) + 12 : x(step) - 12 - readOut.offsetWidth;
    readOut.style.left = `${Math.max(0, Math.min(left, plot.clientWidth - readOut.offsetWidth))}px`;
  }

  function draw() {
    const { clientWidth: width, clientHeight: height } = plot;
    const { all, lastStep, smoothing } = data;
    const now = all.length > 0 && width > 0 ? scalesFor(all, { width, height, lastStep, startsAtZero }) : null;
    scales = now;
    setText(absence, all.length > 0 ? "" : data.absence);
    fill(curves, now && [...drawAxes(now, width, height), ...all.map((one) => drawSeries(one, now, smoothing))]);
    drawCursor();
  }

  /** @param {number | null | undefined} step */
  function moveCursor(step) {
    cursor = step ?? null;
    drawCursor();
  }

  /** @param {PointerEvent} event */
  function follow(event) {
    const x = event.clientX - plot.getBoundingClientRect().left;
    if (scales) moveCursor(steps[indexOfNearest(steps, scales.stepAt(x))]);
  }

  /** @param {KeyboardEvent} event */
  function onkeydown(event) {
    const at = indexOfNearest(steps, cursor ?? 0);
    const leap = Math.ceil(steps.length / 10);
    const moves = { ArrowLeft: -1, ArrowRight: 1, PageDown: -leap, PageUp: leap, Home: -Infinity, End: Infinity };
    const move = new Map(Object.entries(moves)).get(event.key);
    if (!move || event.altKey || event.metaKey) return;
    event.preventDefault();
    moveCursor(steps[Math.max(0, Math.min(steps.length - 1, at + move))]);
  }

  set(plot, {
    onkeydown,
    onpointerdown: follow,
    onpointermove: follow,
    onpointerleave: (event) => event.pointerType === "touch" || moveCursor(null),
    onfocus: () => moveCursor(cursor ?? steps.at(-1)),
    onblur: () => moveCursor(null),
  });
  new ResizeObserver(draw).observe(plot);

  const update = ifChanged((/** @type {typeof data & {hasLegend: boolean}} */ given) => {
    data = { ...given, all: given.all.filter(({ values }) => values.some((value) => value !== null)) };
    steps = [...new Set(data.all.flatMap((series) => series.steps))].sort((a, b) => a - b);
    const named = given.hasLegend && data.all.length > 1 ? data.all : [];
    fill(legend, ...named.map(({ name, colour }) => h("span", "", swatch(colour), name)));
    draw();
  });
  const caption = h("figcaption", "", h("div", "", h("h2", "", title), h("p", "help", hint)), legend);
  return { element: h("figure", "card chart", caption, plot), update };
}
