import { get } from "../../lib/api.js";
import { fill, h } from "../../lib/dom.js";
import { firstSettingsOf, loadDraft } from "../../lib/draft.js";
import { isMix } from "../../lib/mix.js";
import { successiveSignals } from "../../lib/pacing.js";
import { go, href } from "../../lib/router.js";
import { pageHeader } from "../../ui/blocks.js";
import { emptyState } from "../../ui/feedback.js";
import { modelSuggestions } from "../../ui/suggestions.js";
import { fileList, uploadBox } from "./files.js";
import { mixEditor } from "./mix.js";
import { preview } from "./preview.js";
import { hubButton, sampleSetsCard } from "./starters.js";

/** @import { PageMaker } from "../../lib/router.js" */
/** @import { DataFile } from "../../lib/types.js" */

const EXAMPLE = `question,answer
What is the capital of Peru?,Lima.
Who wrote Emma?,Jane Austen.`;

function introduction() {
  const text =
    "Each row is one example of what the model should write. A few hundred are enough to teach a style or a format.";
  const element = emptyState("Upload a file, or pick one", text);
  element.append(h("pre", "example", EXAMPLE));
  return h("div", "card", element);
}

/** @type {PageMaker} */
export async function dataPage({ signal }) {
  const [studio, models, { samples }] = await Promise.all([
    get("/api/studio", signal),
    modelSuggestions(signal),
    get("/api/samples", signal),
  ]);
  /** @type {DataFile[]} */
  let files = [];
  /** @type {string | null} */
  let chosen = null;
  const nextSignal = successiveSignals(signal);
  const detail = h("div", "stack");

  const list = fileList(async (deleted) => {
    await loadFiles();
    if (deleted === chosen) go(href("data"));
    header.querySelector("h1")?.focus();
  });
  async function loadFiles() {
    files = (await get("/api/files", signal)).files;
    showList();
  }
  const showList = () => list.update(files, chosen, firstSettingsOf(loadDraft())["data.train"]);
  /** @param {string} path */
  async function showAdded(path) {
    await loadFiles();
    go(href("data", { file: path }));
  }
  const uploader = uploadBox(studio.max_upload_bytes, signal, (file) => showAdded(file.path));
  const starters = h(
    "div",
    "row data-starters",
    h("a", { class: "button", href: href("data") }, "Sample data"),
    hubButton(),
  );
  await loadFiles();

  /** @param {string} mix As it now is. */
  function showMix(mix) {
    chosen = mix;
    history.replaceState(null, "", href("data", { file: mix }));
    showList();
  }

  const header = pageHeader("Data", "See your examples as the model will see them.");
  return {
    element: h(
      "div",
      "stack",
      header,
      h("div", "data-layout", h("div", "stack", uploader, starters, list.element), detail),
    ),
    show({ query }) {
      chosen = query.get("file");
      showList();
      const current = nextSignal();
      const known = { models, files: files.map(({ path }) => path) };
      if (!chosen) fill(detail, sampleSetsCard(samples, showAdded), introduction());
      else if (isMix(chosen)) fill(detail, mixEditor(chosen, known, current, showMix));
      else fill(detail, preview(chosen, known, current));
    },
  };
}
