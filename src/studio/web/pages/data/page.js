import { get } from "../../lib/api.js";
import { fill, h } from "../../lib/dom.js";
import { successiveSignals } from "../../lib/pacing.js";
import { go, href } from "../../lib/router.js";
import { pageHeader } from "../../ui/blocks.js";
import { emptyState } from "../../ui/feedback.js";
import { modelSuggestions } from "../../ui/suggestions.js";
import { fileList, uploadBox } from "./files.js";
import { preview } from "./preview.js";

/** @import { PageMaker } from "../../lib/router.js" */
/** @import { DataFile } from "../../lib/types.js" */

const EXAMPLE = `question,answer
What is the capital of Peru?,Lima.
"Who wrote ""Emma""?",Jane Austen.`;

function introduction() {
  const text =
    "Each row is one example of what the model should write. A few hundred are enough to teach a style or a format.";
  const element = emptyState("Upload a file, or pick one", text);
  element.append(h("pre", "example", EXAMPLE));
  return h("div", "card", element);
}

/** @type {PageMaker} */
export async function dataPage({ signal }) {
  const [studio, models] = await Promise.all([get("/api/studio", signal), modelSuggestions(signal)]);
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
    list.update(files, chosen);
  }
  const uploader = uploadBox(studio.max_upload_bytes, signal, async (file) => {
    await loadFiles();
    go(href("data", { file: file.path }));
  });
  await loadFiles();

  const header = pageHeader("Data", "See your examples as the model will see them.");
  return {
    element: h("div", "stack", header, h("div", "data-layout", h("div", "stack", uploader, list.element), detail)),
    show({ query }) {
      chosen = query.get("file");
      list.update(files, chosen);
      const previewSignal = nextSignal();
      fill(detail, chosen ? preview(chosen, models, previewSignal) : introduction());
    },
  };
}
