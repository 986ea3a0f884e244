// Uploading files, and the list of them.
import { fileUrl, isAbort, send, upload } from "../../lib/api.js";
import { arrange, fill, h, set, setText, viewsByKey } from "../../lib/dom.js";
import { ago, bytes, lastPart } from "../../lib/format.js";
import { dataName, isMix } from "../../lib/mix.js";
import { href } from "../../lib/router.js";
import { button, filePicker, iconButton } from "../../ui/controls.js";
import { confirmAction } from "../../ui/dialog.js";
import { errorSlot, progressBar } from "../../ui/feedback.js";
import { icon } from "../../ui/icon.js";

/** @import { DataFile } from "../../lib/types.js" */

/**
 * Takes a file that is dropped anywhere on the page, since a near miss would open it in the tab.
 * @param {HTMLElement} target
 * @param {AbortSignal} signal
 * @param {(file: File) => unknown} onFile
 */
function acceptDrops(target, signal, onFile) {
  /** @param {DragEvent} event */
  async function follow(event) {
    if (!event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    target.classList.toggle("dragging", event.type === "dragover");
    if (event.type === "drop") for (const file of [...event.dataTransfer.files]) await onFile(file);
  }
  for (const type of /** @type {const} */ (["dragover", "dragleave", "drop"]))
    addEventListener(type, follow, { signal });
}

// An upload goes on while another page is shown, so these outlast the page.
const error = errorSlot();
const transfers = h("div", "slot stack");
/** @type {((file: DataFile) => Promise<void>) | null} */
let report = null;

/**
 * @param {number} limit In bytes.
 * @param {AbortSignal} signal
 * @param {(file: DataFile) => Promise<void>} onUploaded
 */
export function uploadBox(limit, signal, onUploaded) {
  report = (file) => (signal.aborted ? Promise.resolve() : onUploaded(file));
  signal.addEventListener("abort", error.clear);

  /** @param {File} file */
  async function take(file) {
    error.clear();
    if (file.size > limit)
      return error.show(`“${file.name}” has ${bytes(file.size)}, and the limit is ${bytes(limit)}.`);
    const cancelled = new AbortController();
    const progress = progressBar(`Uploading ${file.name}`);
    const text = h("span", "help", file.name);
    const cancel = button("Cancel", () => cancelled.abort(), "small");
    const transfer = h("div", "transfer", progress.element, h("div", "row spread", text, cancel));
    transfers.append(transfer);
    /** @param {number} sent */
    function onProgress(sent) {
      progress.update(sent / file.size);
      setText(text, `${bytes(sent)} of ${bytes(file.size)}`);
    }
    try {
      const uploaded = await upload(file, onProgress, cancelled.signal);
      await report?.(uploaded);
    } catch (failure) {
      if (!isAbort(failure)) error.show(failure);
    } finally {
      transfer.remove();
    }
  }

  const zone = h(
    "div",
    "drop-zone",
    icon("upload"),
    h("strong", "", "Drop a file here"),
    h("p", "help", `CSV, Excel, JSON, JSONL, Parquet, Arrow or text, up to ${bytes(limit)}`),
    filePicker("Choose a file", take),
  );
  acceptDrops(zone, signal, take);
  return [zone, transfers, error.element];
}

/** @param {(path: string) => unknown} onDeleted */
export function fileList(onDeleted) {
  /** @param {string} path */
  async function remove(path) {
    const body = [h("p", "", "Runs that used it keep their results, but cannot be resumed without it.")];
    const action = () => send("DELETE", fileUrl(lastPart(path)));
    const question = { title: `Delete “${lastPart(path)}”?`, body, verb: "Delete", isDangerous: true, action };
    if (await confirmAction(question)) await onDeleted(path);
  }

  const itemOf = viewsByKey((path) => {
    const isUpload = !isMix(path) && path === `data/${lastPart(path)}`;
    const detail = h("span", "help");
    const name = h("span", "", isUpload || isMix(path) ? dataName(path) : path);
    const link = h("a", { href: href("data", { file: path }), title: path }, name, detail);
    const deleter = isUpload && iconButton("trash", `Delete ${lastPart(path)}`, () => remove(path));
    return { element: h("li", "", link, deleter), link, detail };
  });

  const element = h("ul", { class: "files", "aria-label": "Data files" });
  /**
   * @param {DataFile[]} files
   * @param {string | null} chosen
   * @param {string | undefined} drafted The new run's data. A mix or a Hub data set is listed while it is that.
   */
  function update(files, chosen, drafted) {
    const entries = files.map((file) => [file.path, `${bytes(file.bytes)} · ${ago(file.modified)}`]);
    const isListed = !drafted || drafted === `data/${lastPart(drafted)}` || files.some(({ path }) => path === drafted);
    if (!isListed) entries.unshift([drafted, "For the new run"]);
    const items = entries.map(([path, detail]) => {
      const item = itemOf(path);
      set(item.link, { "aria-current": path === chosen && "true" });
      fill(item.detail, detail);
      return item.element;
    });
    arrange(element, items);
  }
  return { element, update };
}
