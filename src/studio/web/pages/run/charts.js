import { get, runUrl } from "../../lib/api.js";
import { arrange, h } from "../../lib/dom.js";
import { downloadLink } from "../../ui/controls.js";
import { emptyState } from "../../ui/feedback.js";
import { metricCharts } from "../../ui/metric-charts.js";
import { isUnderWay, validates } from "../../ui/run-status.js";
import { usageCharts } from "./usage.js";

/** @import { RunDetails } from "../../lib/types.js" */
/** @import { TabMaker } from "./page.js" */

/**
 * Why a chart is empty.
 * @param {RunDetails} run
 * @param {string} chart
 */
function absence(run, chart) {
  if (chart.startsWith("validation/") && !validates(run)) return "This run holds out no samples to validate on";
  return isUnderWay(run) ? "Waiting for the first step" : "Nothing was recorded";
}

/** @type {TabMaker} */
export function chartsTab({ id, signal }) {
  const charts = metricCharts();
  const usage = usageCharts();
  const csv = downloadLink(runUrl(id, "/download/metrics.csv"), "CSV");
  const tools = h("div", { class: "row", hidden: true }, charts.smoothing, csv);
  const nothing = emptyState("There is nothing to chart", "The run has taken no step.");
  const element = h("div", "stack");
  let shown = "";
  return {
    element,
    tools,
    async update(run) {
      const state = JSON.stringify([run.status, run.step, run.validation_loss, run.validation_reward]);
      if (state === shown && !isUnderWay(run)) return;
      const parts = ["/metrics?points=500", "/usage"].map((part) => get(runUrl(id, part), signal));
      const [metrics, { ranks }] = await Promise.all(parts);
      shown = state;
      tools.hidden = !run.step;
      arrange(element, run.step || isUnderWay(run) ? [charts.element, usage.element] : [nothing]);
      const options = { isAlone: true, absence: (/** @type {string} */ chart) => absence(run, chart) };
      charts.update([{ run, colour: 0, metrics }], { ...options, more: usage.update(ranks, run.step ?? 0) });
    },
  };
}
