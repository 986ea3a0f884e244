// A dialog to choose a model in. A model gets its button only once the planner has found a way to train it here.
import { get, isAbort, messageOf } from "../../lib/api.js";
import { fill, h, newId, setText } from "../../lib/dom.js";
import { bytes, compact, sentence } from "../../lib/format.js";
import { successiveSignals } from "../../lib/pacing.js";
import { button, form, iconButton } from "../../ui/controls.js";
import { loading, notice } from "../../ui/feedback.js";
import { bestFit, workOf } from "./model-fit.js";
import { timeOf } from "./time.js";

/** @import { Draft } from "../../lib/draft.js" */
/** @import { Model, Plan } from "../../lib/types.js" */
/** @import { Fit } from "./model-fit.js" */

/**
 * @typedef {object} Judge
 * @property {(model: Model, signal: AbortSignal) => Promise<Fit>} fitOf Throws why it cannot be trained.
 * @property {(model: string, method: string) => void} choose
 */

const LICENCES = new Map([
  ["apache-2.0", "Apache 2.0"],
  ["mit", "MIT"],
]);

/**
 * @param {Model} model
 * @param {number | null} [parameters]
 */
function factsOf({ licence, downloaded, gated, weight_bytes: size }, parameters) {
  return [
    parameters && `${compact(parameters)} weights`,
    licence ? `licence: ${LICENCES.get(licence) ?? licence}` : "licence not stated",
    downloaded ? "already here" : size && `a download of ${bytes(size)} or more`,
    gated && "its makers must grant access",
  ]
    .filter(Boolean)
    .join(" · ");
}

/** @param {Fit} fit */
function fitText({ method, plan }) {
  const place = { cpu: ", partly from main memory", disk: ", slowly from disk" }[plan.layout["parallel.offload"]] ?? "";
  // The samples' lengths are known, though the plan takes them for a limit. Those of sampled texts are not.
  const time = timeOf({ seconds: plan.seconds, at_most: "sampling" in plan });
  return [`${method.title}${place}`, time].filter(Boolean).join(": ");
}

/**
 * @param {Model} model
 * @param {Judge} judge
 */
function modelRow(model, { fitOf, choose }) {
  const facts = h("p", "help", factsOf(model, model.parameters));
  const verdict = h("div", "verdict", h("span", "help", "Checking…"));
  const about = h("div", "", h("strong", "", model.name), model.description && h("p", "", model.description), facts);
  const element = h("li", { "aria-label": model.name }, about, verdict);

  /**
   * Gives whether it can be trained.
   * @param {AbortSignal} signal
   */
  async function check(signal) {
    try {
      const fit = await fitOf(model, signal);
      const pick = button("Choose", () => choose(model.name, fit.method.id), "small");
      pick.ariaLabel = `Choose ${model.name}`;
      setText(facts, factsOf(model, model.parameters ?? fit.parameters));
      fill(verdict, h("span", "badge finished", fitText(fit)), pick);
      return true;
    } catch (error) {
      if (isAbort(error)) throw error;
      verdict.remove();
      about.append(h("p", "reason", sentence(messageOf(error))));
      return false;
    }
  }
  return { element, check };
}

/**
 * They are checked one at a time, from the top, so that the machine stays free for the page.
 * @param {string} title
 * @param {Model[]} models
 * @param {Judge} judge
 * @param {AbortSignal} signal
 */
function modelList(title, models, judge, signal) {
  const rows = models.map((model) => modelRow(model, judge));
  const [summary, refused] = [h("summary", "help"), h("ul", "models")];
  const fold = h("details", { class: "notes", hidden: true }, summary, refused);
  async function checkAll() {
    for (const { element, check } of rows) {
      if (await check(signal)) continue;
      refused.append(element);
      setText(summary, `${refused.children.length} that cannot be trained here`);
      fold.hidden = false;
      fold.open ||= refused.children.length === rows.length;
    }
  }
  checkAll().catch(() => {}); // Only an abort gets this far.
  const list = h("ul", "models", ...rows.map(({ element }) => element));
  return h("section", { "aria-label": title }, h("h3", "", title), list, fold);
}

/**
 * @param {Judge} judge
 * @param {AbortSignal} closed
 */
function hubSearch(judge, closed) {
  const naming = { placeholder: "A name, such as Qwen", "aria-label": "Search the Hugging Face Hub" };
  const words = h("input", { type: "search", required: true, autocomplete: "off", ...naming });
  const results = h("div", { class: "slot", "aria-live": "polite" });
  const nextSignal = successiveSignals(closed);
  async function search() {
    const signal = nextSignal();
    fill(results, loading("Searching…"));
    try {
      const { models } = await get(`/api/models/search?${new URLSearchParams({ q: words.value })}`, signal);
      const none = notice("info", "No model on the Hub has that in its name. Try a shorter part of it.");
      fill(results, models.length > 0 ? modelList("On the Hub", models, judge, signal) : none);
    } catch (error) {
      if (!isAbort(error)) fill(results, notice("bad", sentence(messageOf(error))));
    }
  }
  const submit = h("button", { type: "submit", class: "button" }, "Search the Hub");
  return [form({ class: "adder", role: "search" }, search, words, submit), results];
}

/**
 * @param {Draft} draft
 * @param {Plan | null} plan The form's.
 * @param {(model: string, method: string) => void} onChoose
 * @param {AbortSignal} signal The page's.
 */
export async function pickModel(draft, plan, onChoose, signal) {
  /** @type {{models: Model[], catalogue: Model[], cache_free_bytes: number}} */
  const { models, catalogue, cache_free_bytes: room } = await get("/api/models", signal);
  const work = workOf(plan);
  const titleId = newId();
  const dialog = h("dialog", { class: "model-picker", "aria-labelledby": titleId });
  const closed = new AbortController();
  /** @type {Judge} */
  const judge = {
    async fitOf({ name, obstacle, downloaded, weight_bytes: size = 0 }, checking) {
      if (obstacle) throw new Error(obstacle);
      if (!downloaded && size > room) throw new Error(`the disk has only ${bytes(room)} free for its download`);
      return bestFit(draft, name, work, checking);
    },
    choose(model, method) {
      dialog.close();
      onChoose(model, method);
    },
  };
  const here = models.filter(({ name, downloaded }) => downloaded && !catalogue.some((known) => known.name === name));
  const close = iconButton("close", "Close", () => dialog.close());
  const note = `Each shows the best method that fits this machine, and its time for ${work.text}. Larger models know more.`;
  const content = [
    h("div", "row spread", h("h2", { id: titleId }, "Choose a model"), close),
    h("p", "muted", note),
    ...hubSearch(judge, closed.signal),
    here.length > 0 && modelList("On this machine", here, judge, closed.signal),
    modelList("Suggested", catalogue, judge, closed.signal),
  ];
  dialog.append(h("div", "stack", content));
  dialog.addEventListener("close", () => {
    closed.abort();
    dialog.remove();
  });
  signal.addEventListener("abort", () => dialog.close(), { signal: closed.signal });
  document.body.append(dialog);
  dialog.showModal();
}
