// Has the model answer every row of a file.
import { get, readTable, runUrl, send, upload } from "../../lib/api.js";
import { arrange, fill, h, ifChanged } from "../../lib/dom.js";
import { lastPart, whole } from "../../lib/format.js";
import { successiveSignals } from "../../lib/pacing.js";
import { card, table } from "../../ui/blocks.js";
import { button, enable, field, filePicker, form, optionsOf, submitButton } from "../../ui/controls.js";
import { emptyState, errorSlot } from "../../ui/feedback.js";
import { icon } from "../../ui/icon.js";
import { manualLink } from "../../ui/manual-link.js";
import { exportState } from "./export-state.js";
import { textOf } from "./predictions.js";

/** @import { DataFile, Labelling } from "../../lib/types.js" */
/** @import { TabMaker } from "./page.js" */

/**
 * @param {string} id
 * @param {Labelling} labelling
 */
function labelledView(id, { file, step, rows }) {
  const address = (/** @type {string} */ type) => runUrl(id, `/download/labelled.${type}`);
  const columns = [...new Set(rows.flatMap(Object.keys))];
  const cells = rows.map((row) =>
    columns.map((name) => h("div", { class: "prediction", "data-title": name }, textOf(row[name]))),
  );
  const downloads = h(
    "div",
    "row",
    h("a", { class: "button primary", href: address("csv"), download: true }, icon("download"), "Download CSV"),
    h("a", { class: "button", href: address("jsonl"), download: true }, "JSON Lines"),
    h("span", "help", `${lastPart(file)} · step ${whole(step)}`),
  );
  const caution = "The first rows are below. The answers are model-labelled, so check some before you rely on them.";
  const preview = h("div", "predictions labelled", table("The first labelled rows", columns, cells));
  return h("div", "stack", downloads, h("p", "muted", caution), preview);
}

/**
 * The file, and how to read it.
 * @param {AbortSignal} signal
 */
function fileChoice(signal) {
  const [file, column] = [h("select", { required: true }), h("select")];
  const sheet = h("input", { placeholder: "The only one with rows" });
  const sheetField = field("Sheet", sheet);
  const nextSignal = successiveSignals(signal);

  /** @param {string[]} names */
  const offerColumns = (names) => fill(column, optionsOf([["", "As in training"], ...names]));
  function showColumns() {
    sheetField.hidden = !/\.xls[xm]$/i.test(file.value);
    offerColumns([]);
    if (!file.value) return;
    const settings = { "data.train": file.value, "data.sheet": sheetField.hidden ? "" : sheet.value };
    // What is wrong with a file is said once it is labelled.
    readTable(settings, nextSignal()).then(
      ({ columns }) => offerColumns(columns),
      () => {},
    );
  }
  for (const control of [file, sheet]) control.addEventListener("change", showColumns);

  /** @param {string | null} wanted Otherwise the newest. */
  async function list(wanted) {
    /** @type {{files: DataFile[]}} */
    const { files } = await get("/api/files", signal);
    const paths = files.map(({ path }) => path);
    fill(file, optionsOf(paths.length > 0 ? paths : [["", "Upload one first"]], wanted ?? undefined));
    showColumns();
  }
  const picker = filePicker("Upload", async (given) => list((await upload(given, () => {}, signal)).path));
  const fileField = field("File", file, "A table, or a text with one prompt on each line.");
  file.replaceWith(h("div", "adder"));
  fileField.querySelector(".adder")?.append(file, ...picker);
  return {
    fields: [fileField, sheetField, field("Column to answer", column, "The model never sees an answer that is there.")],
    body: () => ({ file: file.value, column: column.value, sheet: sheetField.hidden ? "" : sheet.value }),
    list,
  };
}

/** @type {TabMaker} */
export function labelTab({ id, signal, refresh }) {
  const choice = fileChoice(signal);
  const longest = h("input", { type: "number", min: 1, step: 1, placeholder: "256" });
  const longestField = field("Longest answer", longest, "In tokens, of which a word has one or two.");
  const submit = submitButton("Label every row");
  const stop = button("Stop", () => send("DELETE", runUrl(id, "/labels")).then(refresh));
  const replaces = h("span", "help", "This replaces the answers below.");
  const error = errorSlot();
  const state = exportState("Labelling", (/** @type {Labelling} */ done) => labelledView(id, done));
  let isWorking = false;

  async function start() {
    error.clear();
    const limit = longest.value ? { max_tokens: longest.valueAsNumber } : {};
    await send("POST", runUrl(id, "/labels"), { ...choice.body(), ...limit });
    await refresh();
  }
  const content = card(
    ["Label a file", manualLink("evaluation", "answering-a-file", "How rows are read")],
    h("p", "muted", "The model answers each row, and you download the rows with their answers."),
    form(
      { class: "stack" },
      () => start().catch(error.show),
      h("div", "fields", choice.fields, longestField),
      h("div", "row", submit, stop, replaces),
    ),
    error.element,
    state.element,
  );
  const notYet = emptyState(
    "There is nothing to label with yet",
    "A run can label a file once it has saved a checkpoint: when it finishes, or when you stop it.",
  );
  const element = h("div");
  /** @type {string | null} */
  let lastFile = null;
  const listFiles = ifChanged(() => choice.list(lastFile).catch(error.show));
  return {
    element,
    isBusy: () => isWorking,
    async update(run) {
      if (!run.has_weights) return arrange(element, [notYet]);
      /** @type {Labelling} */
      const now = await get(runUrl(id, "/labels"), signal);
      [isWorking, lastFile] = [now.status === "working", now.file];
      listFiles();
      state.update(now);
      enable(submit, !isWorking);
      stop.hidden = !isWorking;
      replaces.hidden = now.status !== "ready";
      longestField.hidden = !run.can_chat;
      arrange(element, [content]);
    },
  };
}
