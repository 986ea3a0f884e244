// The run's reports: has them made, shows how far they are, and chooses among them.
import { get, runUrl, send, upload } from "../../lib/api.js";
import { arrange, fill, h, ifChanged, set, setText } from "../../lib/dom.js";
import { lastPart, sentence } from "../../lib/format.js";
import { card } from "../../ui/blocks.js";
import { button, downloadLink, enable, filePicker, optionsOf } from "../../ui/controls.js";
import { emptyState, notice, progressBar } from "../../ui/feedback.js";
import { isUnderWay } from "../../ui/run-status.js";
import { reportView } from "./report-view.js";

/** @import { DataFile } from "../../lib/types.js" */
/** @import { TabMaker } from "./page.js" */

/**
 * @typedef {object} ReportState
 * @property {string} name
 * @property {string | null} file
 * @property {"absent" | "waiting" | "working" | "ready" | "failed"} status
 * @property {string | null} message
 * @property {{detail: string, fraction: number} | null} progress
 * @property {number | null} created
 */

const HELD_OUT = "held-out";

/**
 * @param {(file: string) => Promise<void>} evaluate
 * @param {AbortSignal} signal
 */
function otherFileCard(evaluate, signal) {
  const choice = h("select", { "aria-label": "File to evaluate on" });
  const start = button("Evaluate", () => evaluate(choice.value));
  const allowStart = () => enable(start, choice.value !== "");
  choice.addEventListener("change", allowStart);
  const picker = filePicker("Upload a file", async (file) => {
    const { path } = await upload(file, () => {}, signal);
    await listFiles(path);
    await evaluate(path);
  });
  /** @param {string} [chosen] */
  async function listFiles(chosen) {
    /** @type {{files: DataFile[]}} */
    const { files } = await get("/api/files", signal);
    const paths = files.map(({ path }) => path);
    // None is chosen beforehand, since the newest is usually the one that the run has seen.
    fill(choice, optionsOf([["", "Choose a file"], ...paths], chosen));
    allowStart();
  }
  const help = h("p", "muted", "Choose examples that the run has not seen, with the same columns as its own.");
  const element = card("Evaluate on another file", help, h("div", "row", h("div", "adder", choice, start), picker));
  return { element, listFiles };
}

function workingView() {
  const bar = progressBar("Making the report");
  const detail = h("p", "help");
  const text = h("p", "muted", "Both models are tried on the same rows. You can leave this page meanwhile.");
  /** @param {ReportState["progress"]} progress */
  function update(progress) {
    bar.update(progress?.fraction ?? null);
    setText(detail, sentence(progress?.detail ?? "starting"));
  }
  return { element: card("Is it better? Finding out…", text, h("div", "transfer", bar.element, detail)), update };
}

/** @type {TabMaker} */
export function reportTab({ id, signal, refresh }) {
  let chosen = HELD_OUT;
  /** @type {ReportState | undefined} */
  let current;
  let shown = "";
  let hasFiles = false;

  /**
   * @param {string | null | undefined} file
   * @param {boolean} now
   */
  async function request(file, now = false) {
    ({ name: chosen } = await send("POST", runUrl(id, "/reports"), { now, ...(file && { file }) }));
    await refresh();
  }
  const otherFile = otherFileCard(request, signal);
  const working = workingView();
  const choice = h("select", { "aria-label": "Rows to report on" });
  choice.addEventListener("change", () => {
    chosen = choice.value;
    refresh();
  });
  const listReports = ifChanged((/** @type {[string, string][]} */ options) => fill(choice, optionsOf(options)));
  const download = downloadLink("", "Download the report");
  const again = button("Make it again", () => request(current?.file), "small");
  again.hidden = download.hidden = true;
  const body = h("div", "stack");
  const element = h("div", "stack report");
  const notYet = emptyState(
    "Is it better? The report comes when the run ends",
    "It puts the base and the tuned model side by side on rows that training has not seen.",
  );
  const noWeights = emptyState("There is nothing to report on", "The run ended before it saved anything.");

  /** @param {ReportState} state */
  async function viewOf({ name, file, status, message }) {
    if (status === "ready") return [reportView(await get(runUrl(id, `/reports/${name}`), signal), otherFile.element)];
    if (status === "waiting") {
      const text = "It is made once the other runs and reports have ended, so that it does not slow them down.";
      const now = button("Make it now", () => request(file, true));
      return [emptyState("The report is waiting its turn", text, now)];
    }
    if (status !== "failed") return [working.element];
    const retry = h(
      "div",
      "row",
      button("Try again", () => request(file)),
    );
    const failure = notice("bad", h("strong", "", "The report could not be made. "), sentence(message ?? ""), retry);
    return [h("div", { role: "alert" }, failure), otherFile.element];
  }

  return {
    element,
    tools: h("div", "row", again, download),
    isBusy: () => current?.status === "working",
    async update(run) {
      if (isUnderWay(run) || !run.has_weights) {
        again.hidden = download.hidden = true;
        return arrange(element, [isUnderWay(run) ? notYet : noWeights]);
      }
      if (!hasFiles) await otherFile.listFiles();
      hasFiles = true;
      const find = (/** @type {ReportState[]} */ all) => all.find(({ name }) => name === chosen) ?? all[0];
      /** @type {{reports: ReportState[]}} */
      let { reports } = await get(runUrl(id, "/reports"), signal);
      listReports(reports.map(({ name, file }) => [name, file ? lastPart(file) : "Held-out rows"]));
      const { status, file } = find(reports);
      if (status === "absent") ({ reports } = await send("POST", runUrl(id, "/reports"), file ? { file } : {}, signal));

      const state = find(reports);
      current = state;
      working.update(state.progress);
      const key = JSON.stringify({ ...state, progress: null });
      if (key !== shown) fill(body, await viewOf(state));
      shown = key;
      if (state.name === chosen) choice.value = chosen;
      again.hidden = download.hidden = state.status !== "ready";
      set(download, { href: runUrl(id, `/reports/${state.name}/download`) });
      arrange(element, reports.length < 2 ? [body] : [choice, body]);
    },
  };
}
