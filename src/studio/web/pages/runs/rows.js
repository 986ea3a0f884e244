// The rows of the table of runs. Each is made once and then changed in place, so that polling disturbs nothing.
import { fill, h, ifChanged, set, setText } from "../../lib/dom.js";
import { ago, duration, figure, sentence, whole } from "../../lib/format.js";
import { href } from "../../lib/router.js";
import { progressBar } from "../../ui/feedback.js";
import { runActions } from "../../ui/run-actions.js";
import { failureOf, fractionDone, scoresOf, statusBadge, summaryOf } from "../../ui/run-status.js";

/** @import { Run } from "../../lib/types.js" */

const COLUMNS = {
  pick: h("span", "visually-hidden", "Select"),
  name: "Run",
  status: "Status",
  steps: "Progress",
  loss: "Training",
  validation: "Validation",
  created: "Created",
  actions: h("span", "visually-hidden", "Actions"),
};

export function headRow() {
  const cells = Object.entries(COLUMNS).map(([name, title]) => h("th", { class: name, scope: "col" }, title));
  return h("tr", "", cells);
}

/** @param {string} title */
export function groupRow(title) {
  return h("tr", "group", h("th", { colspan: Object.keys(COLUMNS).length }, title));
}

/** @param {Run} run */
function progressText(run) {
  if (run.status === "failed" && run.error) return sentence(failureOf(run));
  if (run.status === "queued")
    return run.queue_position === 1 ? "Next to start" : `Number ${run.queue_position} in line`;
  if (run.status === "starting") return run.activity ?? "Getting ready";
  if (!run.steps) return "Not started";
  if (run.status === "finished") return `${whole(run.steps)} steps${run.seconds ? ` in ${duration(run.seconds)}` : ""}`;
  const left = run.status === "running" && run.seconds_left !== null ? ` · ${duration(run.seconds_left)} left` : "";
  return `${whole(run.step ?? 0)} of ${whole(run.steps)}${left}`;
}

/**
 * @param {Run} run
 * @param {number | null} score
 */
const scoreText = (run, score) => [figure(score), score !== null && h("div", "help", scoresOf(run).name)];

/** @param {{onSelect: (isSelected: boolean) => void, onChange: () => unknown, onDeleted: () => unknown}} listeners */
export function runRow({ onSelect, onChange, onDeleted }) {
  const pick = h("input", { type: "checkbox", onchange: (event) => onSelect(event.target.checked) });
  const [link, summary, steps] = [h("a"), h("div", "help"), h("div", "help")];
  const [loss, validation, created] = [h("td", "loss"), h("td", "validation"), h("td", "created")];
  const badge = statusBadge();
  const progress = progressBar("Steps done");
  const actions = runActions({ onChange, onDeleted, look: "small" });
  const element = h(
    "tr",
    "",
    h("td", "pick", h("label", "", pick)),
    h("td", "name", link, summary),
    h("td", "status", badge.element),
    h("td", "steps", progress.element, steps),
    [loss, validation, created],
    h("td", "actions", actions.element),
  );

  const update = ifChanged((/** @type {Run} */ run, /** @type {string} */ age) => {
    set(element, { "data-status": run.status });
    set(pick, { "aria-label": `Select ${run.name}` });
    set(link, { href: href(`runs/${run.id}`) });
    set(steps, { title: progressText(run) });
    setText(link, run.name);
    setText(summary, summaryOf(run));
    setText(steps, progressText(run));
    fill(loss, scoreText(run, scoresOf(run).training));
    fill(validation, scoreText(run, scoresOf(run).validation));
    setText(created, age);
    progress.element.hidden = ["queued", "failed", "finished"].includes(run.status);
    progress.update(run.status === "starting" ? null : fractionDone(run));
    badge.update(run);
    actions.update(run);
  });

  /** @param {Run} run */
  function show(run) {
    update(run, ago(run.created));
    return element;
  }
  return { show };
}
