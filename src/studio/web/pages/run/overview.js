// The top of a run's page: its name, state and newest figures.
import { fill, h, ifChanged, setText } from "../../lib/dom.js";
import { counted, duration, figure, heading, sentence, whole } from "../../lib/format.js";
import { href, setTitle } from "../../lib/router.js";
import { definitions } from "../../ui/blocks.js";
import { button } from "../../ui/controls.js";
import { loading, notice, progressBar } from "../../ui/feedback.js";
import { copyRun } from "../../ui/run-actions.js";
import { failureOf, fractionDone, isActive, scoresOf, statusBadge, summaryOf } from "../../ui/run-status.js";
import { nextSteps } from "./next-steps.js";

/** @import { Run } from "../../lib/types.js" */

/** @type {((run: Run) => [string, string])[]} */
const FIGURES = [
  (run) => ["Step", run.steps ? `${whole(run.step ?? 0)} of ${whole(run.steps)}` : whole(null)],
  (run) => [heading(scoresOf(run).name), figure(scoresOf(run).training)],
  (run) => [`Validation ${scoresOf(run).name}`, figure(scoresOf(run).validation)],
  (run) => ["Tokens a second", whole(run.tokens_per_second)],
  (run) => ["Time trained", duration(run.seconds || null)],
  (run) => ["Time left", duration(run.status === "running" ? run.seconds_left : null)],
];

/** @param {Pick<Run, "id" | "status" | "error" | "activity" | "queue_position">} run */
function stateNote({ id, status, error, activity, queue_position }) {
  switch (status) {
    case "queued":
      return notice("info", `Number ${queue_position} in the queue. It starts when the runs before it have ended.`);
    case "starting":
      return loading(activity ? `Starting: ${activity}` : "Starting…");
    case "stopping":
      return loading("Saving a checkpoint, to resume from later…");
    case "failed": {
      const log = h("a", { class: "button small", href: href(`runs/${id}/log`) }, "Read the log");
      const change = button("Change the settings", () => copyRun(id), "small");
      const reason = h("p", "", h("strong", "", "The run failed. "), error && sentence(error));
      return notice("bad", reason, h("div", "row", log, change));
    }
    default:
      return null;
  }
}

/**
 * @param {string} runId
 * @param {HTMLElement} actions
 */
export function overview(runId, actions) {
  const [name, summary, note] = [h("h1"), h("p", "muted"), h("div", "slot")];
  const badge = statusBadge();
  const progress = progressBar("Steps done");
  /** @type {[HTMLElement, HTMLElement][]} */
  const entries = FIGURES.map(() => [h("span"), h("span")]);
  const figures = definitions("stats", entries);
  const showNote = ifChanged((/** @type {Parameters<typeof stateNote>[0]} */ state) => fill(note, stateNote(state)));
  const header = h(
    "header",
    "page-header run-header",
    h("div", "", h("div", "row", name, badge.element), summary),
    actions,
  );
  const next = nextSteps(runId);
  const strip = h("div", "card run-figures", figures, progress.element, next.element);

  /** @param {Run} run */
  function update(run) {
    const { id, status, activity, queue_position, nproc, replicas } = run;
    const processes = [
      nproc && nproc > 1 && `${whole(nproc)} processes`,
      replicas && replicas > 1 && counted(replicas, "replica"),
      run.origin === "command_line" && "started from the command line",
    ];
    setTitle(run.name);
    setText(name, run.name);
    setText(summary, [summaryOf(run), ...processes].filter(Boolean).join(" · "));
    for (const [i, [term, definition]] of entries.entries()) {
      const [label, value] = FIGURES[i](run);
      setText(term, label);
      setText(definition, value);
      // Only a run at work has figures still to come.
      term.closest("div")?.toggleAttribute("hidden", value === figure(null) && !isActive(run));
    }
    strip.dataset.status = status;
    strip.hidden = !run.steps && !isActive(run) && status !== "finished";
    badge.update(run);
    next.update(run);
    progress.element.hidden = status === "finished";
    progress.update(fractionDone(run));
    showNote({ id, status, error: failureOf(run), activity, queue_position });
  }
  return { elements: [header, note, strip], update };
}
