// Tasks, methods and presets: names for sets of recipe keys. The draft holds only the keys, so which one is chosen is
// always read from those, and an imported recipe or a copied run has its names too.

/** @import { Draft } from "./draft.js" */
/** @import { Settings } from "./types.js" */

/** @typedef {{id: string, title: string, text: string}} Option */

/**
 * @typedef {object} TaskParts
 * @property {string[]} objectives Choosing the task sets the first.
 * @property {string[]} unread The columns' keys that it has no use for.
 * @property {string[]} [keys] Those to ask for beside it.
 * @property {[string, string]} quickRates For an adapter, and for all weights. Empty for auto.
 */

/** @typedef {Option & TaskParts} Task */

const OF_PAIRS = ["data.rejected", "data.rejected_prompt"];
const OF_ANSWERS = ["data.format", "data.answer", "data.parent", "data.id", ...OF_PAIRS];

/** @type {Task[]} */
export const TASKS = [
  {
    id: "answers",
    title: "Teach answers",
    text: "It learns to write what your rows do: answers, chats or plain text.",
    objectives: ["cross_entropy"],
    unread: [...OF_PAIRS, "data.label"],
    quickRates: ["1e-3", "5e-5"],
  },
  {
    id: "preferences",
    title: "Learn preferences",
    text: "Each row has a better and a worse answer. It learns to favour the better.",
    objectives: ["dpo", "ipo", "hinge", "cpo", "simpo", "orpo", "kto"],
    unread: ["data.format", "data.label"],
    quickRates: ["2e-4", "2e-5"],
  },
  {
    id: "rewards",
    title: "Learn from rewards",
    text: "It tries each prompt several times, and learns from the attempts that score best.",
    objectives: ["grpo"],
    unread: ["data.format", "data.label", ...OF_PAIRS],
    keys: ["objective.reward", "objective.max_tokens"],
    quickRates: ["", ""],
  },
  {
    id: "distil",
    title: "Distil a larger model",
    text: "It learns to write as a larger model of the same family does.",
    objectives: ["distill"],
    unread: [...OF_PAIRS, "data.label"],
    keys: ["objective.teacher"],
    quickRates: ["1e-3", "5e-5"],
  },
  {
    id: "classify",
    title: "Classify",
    text: "It sorts texts into the classes that your rows are labelled with.",
    objectives: ["classification"],
    unread: OF_ANSWERS,
    quickRates: ["1e-3", ""],
  },
  {
    id: "number",
    title: "Predict a number",
    text: "It reads a text and gives a number, such as a price or a rating.",
    objectives: ["regression"],
    unread: OF_ANSWERS,
    quickRates: ["1e-3", ""],
  },
];

/** @type {Option[]} From the one that can learn most to the one that needs least memory. */
export const METHODS = [
  { id: "full", title: "All weights", text: "Changes the whole model. Learns most, and needs most memory." },
  { id: "lora", title: "LoRA", text: "Trains a small add-on. Usually as good, in far less memory." },
  { id: "qlora", title: "QLoRA", text: "LoRA on a compressed model. The least memory, but slower." },
];

/** @type {Option[]} */
export const PRESETS = [
  { id: "quick", title: "Quick try", text: "A few bold steps, to see whether it learns at all." },
  { id: "balanced", title: "Balanced", text: "Reads all your rows once, or more often if they are few." },
  { id: "best", title: "Best result", text: "Reads them five times, and keeps the step that did best." },
];

const PRESET_KEYS = [
  "train.steps",
  "train.epochs",
  "train.batch",
  "optimizer.lr",
  "optimizer.warmup_ratio",
  "eval.best",
];

/** They name a version or parts of one model. */
const MODEL_KEYS = [
  "revision",
  "train.freeze",
  "optimizer.second_lr",
  "optimizer.second_lr_for",
  "parallel.keep_whole",
  "lora.init",
  "lora.targets",
  "lora.token_rows",
  "lora.modules_to_save",
];

/** @type {(draft: Draft, key: string) => string} */
const firstOf = (draft, key) => draft.values[key]?.[0] ?? "";

/**
 * Whether another objective may refuse it.
 * @param {string} key
 */
export const belongsToTask = (key) => /^(objective|eval)\./.test(key);

/**
 * Drops keys, and then sets others.
 * @param {Draft} draft
 * @param {(key: string) => boolean} isDropped
 * @param {Settings} settings An empty value stands for the default.
 * @returns {Draft}
 */
export function edited(draft, isDropped, settings) {
  const kept = Object.entries(draft.values).filter(([key]) => !isDropped(key) && !(key in settings));
  const given = Object.entries(settings).flatMap(([key, value]) => (value ? [[key, [value]]] : []));
  return { ...draft, values: Object.fromEntries([...kept, ...given]) };
}

/**
 * With `auto` resolved, as far as the settings tell.
 * @param {Draft} draft
 */
export function objectiveOf(draft) {
  const name = firstOf(draft, "objective.name");
  if (name && name !== "auto") return name;
  return firstOf(draft, "data.format") === "preference" || firstOf(draft, "data.rejected") ? "dpo" : "cross_entropy";
}

/** @param {Draft} draft */
export const taskOf = (draft) => TASKS.find(({ objectives }) => objectives.includes(objectiveOf(draft))) ?? TASKS[0];

/** @param {Draft} draft */
export function methodOf(draft) {
  if (firstOf(draft, "lora.quantize") === "nf4") return "qlora";
  return Number(firstOf(draft, "lora.rank")) > 0 || firstOf(draft, "lora.init") ? "lora" : "full";
}

/**
 * @param {Draft} draft
 * @param {string} preset
 * @returns {Settings}
 */
function settingsOfPreset(draft, preset) {
  const task = taskOf(draft);
  const samples = task.id === "rewards";
  if (preset === "balanced") return {};
  if (preset === "best") return { "train.epochs": "5", "eval.best": samples ? "reward" : "loss" };
  // A step of sampling is several attempts at each prompt.
  if (samples) return { "train.steps": "24", "train.batch": "4" };
  const rate = task.quickRates[methodOf(draft) === "full" ? 1 : 0];
  return { "train.steps": "30", "train.batch": "8", "optimizer.lr": rate, "optimizer.warmup_ratio": "0.1" };
}

/**
 * Empty if the numbers are the user's own.
 * @param {Draft} draft
 */
export function presetOf(draft) {
  const matches = (/** @type {Settings} */ settings) =>
    PRESET_KEYS.every((key) => (draft.values[key] ?? []).join() === (settings[key] ?? ""));
  return PRESETS.find(({ id }) => matches(settingsOfPreset(draft, id)))?.id ?? "";
}

/**
 * @param {Draft} draft
 * @param {string} preset Empty leaves the draft as it is.
 */
export function withPreset(draft, preset) {
  return preset ? edited(draft, (key) => PRESET_KEYS.includes(key), settingsOfPreset(draft, preset)) : draft;
}

/**
 * @param {Draft} draft
 * @param {string} id
 */
export function withTask(draft, id) {
  const { objectives, unread } = /** @type {Task} */ (TASKS.find((task) => task.id === id));
  const isPairs = firstOf(draft, "data.format") === "preference";
  const isDropped = (/** @type {string} */ key) =>
    belongsToTask(key) || unread.includes(key) || (isPairs && key === "data.format");
  return withPreset(edited(draft, isDropped, { "objective.name": objectives[0] }), presetOf(draft));
}

/**
 * @param {Draft} draft
 * @param {string} id
 */
export function withMethod(draft, id) {
  /** @type {Settings} */
  const adapter = { "lora.quantize": id === "qlora" ? "nf4" : "" };
  if (methodOf(draft) === "full") adapter["lora.rank"] = "16";
  const now = id === "full" ? edited(draft, (key) => key.startsWith("lora."), {}) : edited(draft, () => false, adapter);
  return withPreset(now, presetOf(draft));
}

/**
 * @param {Draft} draft
 * @param {string} model
 */
export function withModel(draft, model) {
  const isAnother = firstOf(draft, "model") !== model;
  return edited(draft, (key) => isAnother && MODEL_KEYS.includes(key), { model });
}
