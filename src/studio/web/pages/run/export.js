import { get, runUrl, send } from "../../lib/api.js";
import { arrange, fill, h, ifChanged, setText } from "../../lib/dom.js";
import { card, codeBlock } from "../../ui/blocks.js";
import { button, enable, optionsOf } from "../../ui/controls.js";
import { emptyState } from "../../ui/feedback.js";
import { manualLink } from "../../ui/manual-link.js";
import { downloadView, exportState } from "./export-state.js";
import { pushCard } from "./push.js";

/** @import { Export, Exports } from "../../lib/types.js" */
/** @import { TabMaker } from "./page.js" */

/** @type {[string, string][]} */
const FLOATS = [
  ["", "As the model is stored"],
  ["fp32", "fp32: exact, largest"],
  ["bf16", "bf16: half the size, the usual"],
  ["fp16", "fp16: half the size, for older GPUs"],
];

/** @type {{name: "adapter" | "model" | "gguf", title: string, text: string, types?: [string, string][]}[]} */
const DOWNLOADS = [
  {
    name: "adapter",
    title: "Adapter",
    text: "Only what was learnt: a small file for PEFT or vLLM, used with the base model.",
  },
  {
    name: "model",
    title: "Merged model",
    text: "The whole model, for transformers and anything that reads the Hub’s format.",
    types: FLOATS,
  },
  {
    name: "gguf",
    title: "GGUF",
    text: "One file for Ollama, llama.cpp and LM Studio. Fewer bits make it smaller, and its answers worse.",
    types: [
      ...FLOATS,
      ["q8_0", "q8_0: 8 bits, almost no loss"],
      ["q6_k", "q6_k: 6 bits, very little loss"],
      ["q5_k_m", "q5_k_m: 5 bits, little loss"],
      ["q4_k_m", "q4_k_m: 4 bits, small and popular"],
      ["q4_0", "q4_0: 4 bits, smallest, most loss"],
    ],
  },
];

/**
 * @param {(typeof DOWNLOADS)[number]} download
 * @param {(name: string, body: object) => Promise<void>} start
 */
function downloadCard({ name, title, text, types }, start) {
  const state = exportState(`Writing the ${title}`, downloadView);
  const type = h("select", { "aria-label": `Precision of the ${title}` }, optionsOf(types ?? []));
  const prepare = button("Prepare", () => start(name, type.value ? { dtype: type.value } : {}));
  const controls = h("div", "adder", types && type, prepare);
  /**
   * @param {Export} now
   * @param {boolean} isFinished
   */
  function update(now, isFinished) {
    state.update(now);
    controls.hidden = (!types && isFinished) || now.status === "unavailable";
    setText(prepare, now.status === "ready" ? "Prepare again" : "Prepare");
    enable(prepare, now.status !== "working");
  }
  return { name, element: card(title, h("p", "muted", text), controls, state.element), update };
}

function ollamaCard() {
  const content = h("div");
  const update = ifChanged((/** @type {Export["ollama"]} */ commands) => {
    if (!commands) return fill(content, h("p", "muted", "Prepare a GGUF file above, and the commands appear here."));
    /** @type {(where: string, what: string, text: string) => Node} */
    const way = (where, what, text) => h("div", "field", h("p", "muted", where), codeBlock(what, text));
    const here = way("On the machine where the studio runs:", "the commands for this machine", commands.here);
    const elsewhere = way(
      "Elsewhere, download the file and its Modelfile, and in their folder:",
      "the commands for a download",
      commands.downloaded,
    );
    fill(content, h("div", "halves", here, elsewhere));
  });
  return { element: card(["Run it in Ollama", manualLink("gguf", "ollama", "About GGUF")], content), update };
}

/** @type {TabMaker} */
export function exportTab({ id, signal, refresh }) {
  let isWorking = false;
  /**
   * @param {string} name
   * @param {object} body
   */
  async function start(name, body) {
    await send("POST", runUrl(id, `/exports/${name}`), body);
    await refresh();
  }
  const downloads = DOWNLOADS.map((download) => downloadCard(download, start));
  const push = pushCard((body) => start("push", body), signal);
  const ollama = ollamaCard();
  const cards = [h("div", "downloads", ...downloads.map(({ element }) => element)), ollama.element, push.element];
  const notYet = emptyState(
    "There is nothing to export yet",
    "A run can be exported once it has saved a checkpoint: when it finishes, or when you stop it.",
  );
  const element = h("div", "stack");
  return {
    element,
    isBusy: () => isWorking,
    async update(run) {
      if (!run.has_weights) return arrange(element, [notYet]);
      /** @type {Exports} */
      const exports = await get(runUrl(id, "/exports"), signal);
      isWorking = Object.values(exports).some(({ status }) => status === "working");
      for (const { name, update } of downloads) update(exports[name], run.status === "finished");
      ollama.update(exports.gguf.ollama);
      ollama.element.hidden = exports.gguf.status === "unavailable";
      await push.update(exports);
      arrange(element, cards);
    },
  };
}
