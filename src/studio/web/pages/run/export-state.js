// Shows how far an export, a push or a labelling has come.
import { worded } from "../../lib/advice.js";
import { arrange, fill, h, ifChanged, setText, webAddress } from "../../lib/dom.js";
import { bytes, sentence, whole } from "../../lib/format.js";
import { notice, progressBar } from "../../ui/feedback.js";
import { icon } from "../../ui/icon.js";

/** @import { Export, TaskState } from "../../lib/types.js" */

/** @param {Export} state */
export function downloadView({ url, bytes: size, step, dtype, ollama }) {
  const facts = [dtype, size !== null && bytes(size), step !== null && `step ${whole(step)}`]
    .filter(Boolean)
    .join(" · ");
  const link = h("a", { class: "button primary", href: webAddress(url), download: true }, icon("download"), "Download");
  const beside = url && webAddress(url.replace(/[^/]*$/, "Modelfile?as_saved=1"));
  const modelfile = ollama && h("a", { class: "button", href: beside, download: true }, "Modelfile");
  return h("div", "row", link, modelfile, h("span", "help", facts));
}

/**
 * @template {TaskState} State
 * @param {string} label
 * @param {(state: State) => Node} readyView
 */
export function exportState(label, readyView) {
  const progress = progressBar(label);
  const detail = h("p", "help");
  const working = h("div", "transfer", progress.element, detail);
  const outcome = h("div", "stack");
  const element = h("div", { class: "slot", "aria-live": "polite" });
  working.ariaLive = "off";

  const update = ifChanged((/** @type {State} */ state) => {
    const { status, warnings } = state;
    const message = worded(state);
    progress.update(state.progress?.fraction ?? null);
    setText(detail, state.progress ? `${state.progress.label}: ${state.progress.detail}` : "Working…");
    if (status === "ready")
      fill(outcome, readyView(state), ...warnings.map((text) => notice("warning", sentence(text))));
    else
      fill(
        outcome,
        message && (status === "failed" ? notice("bad", sentence(message)) : h("p", "help", sentence(message))),
      );
    arrange(element, status === "working" ? [working] : outcome.hasChildNodes() ? [outcome] : []);
  });
  return { element, update };
}
