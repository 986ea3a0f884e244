import { get, runUrl } from "../../lib/api.js";
import { arrange, h } from "../../lib/dom.js";
import { downloadLink } from "../../ui/controls.js";
import { emptyState } from "../../ui/feedback.js";

/** @import { TabMaker } from "./page.js" */

const MOST_PIECES = 2000;

/** @type {TabMaker} */
export function logTab({ id, signal }) {
  const lines = h("pre", { class: "log", tabindex: 0, role: "region", "aria-label": "Log" });
  const notYet = emptyState("Nothing is logged yet", "What the run says appears here as soon as it starts.");
  const elsewhere = emptyState(
    "The log is in the terminal",
    "This run was started from the command line, and wrote there.",
  );
  const download = downloadLink(runUrl(id, "/download/log.txt"), "Whole log");
  download.hidden = true;
  const element = h("div");
  let from = "";
  return {
    element,
    tools: download,
    async update(run) {
      /** @type {{text: string, next: number}} */
      const { text, next } = await get(runUrl(id, `/log${from}`), signal);
      from = `?from=${next}`;
      const isAtEnd = lines.scrollHeight - lines.scrollTop - lines.clientHeight < 8;
      if (text) lines.append(text);
      download.hidden = !lines.hasChildNodes();
      arrange(element, [lines.hasChildNodes() ? lines : run.origin === "command_line" ? elsewhere : notYet]);
      // Whoever has scrolled up is reading.
      if (!isAtEnd) return;
      while (lines.childNodes.length > MOST_PIECES) lines.firstChild?.remove();
      lines.scrollTop = lines.scrollHeight;
    },
  };
}
