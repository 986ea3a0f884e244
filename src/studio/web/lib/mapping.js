// What a table's rows can hold, and the recipe keys that say which column is what.

import { itemsIn, listText } from "./lists.js";

/** @import { Settings } from "./types.js" */

/**
 * @typedef {object} Role
 * @property {string} id
 * @property {string} key Roles that share a key are joined, in their order.
 * @property {string} label
 * @property {string[]} names Columns that usually have the role.
 * @property {boolean} [optional]
 */

/** @typedef {{id: string, label: string, settings: Settings, roles: Role[]}} Kind */
/** @typedef {{kind: string, columns: Record<string, string>}} Mapping */

/** @type {(id: string, label: string, names: string, key?: string) => Role} */
const role = (id, label, names, key = "data.prompt") => ({ id, key, label, names: names.split(" ").filter(Boolean) });

/** @type {(role: Role) => Role} */
const optional = (required) => ({ ...required, optional: true });

/** @type {(id: string, label: string, ...roles: Role[]) => Kind} */
const format = (id, label, ...roles) => ({ id, label, settings: { "data.format": id }, roles });

const PROMPT = role("prompt", "Prompt", "prompt question instruction input");
const ANSWER = role("answer", "Answer", "answer response output completion", "data.answer");
const SYSTEM = optional(role("system", "System text", "system", "data.system"));
const LABELLED = [
  role("prompt", "Text", "text sentence prompt question instruction input"),
  role("label", "Label", "label labels class target score", "data.label"),
];

/** In the order in which they are guessed. */
const GUESSED_KINDS = [
  format("tokens", "Token ids", role("ids", "Token ids", "input_ids")),
  format(
    "preference",
    "A better and a worse answer",
    optional({ ...PROMPT, names: [...PROMPT.names, "prompt_ids"] }),
    role("chosen", "Better answer", "chosen chosen_ids", "data.answer"),
    role("rejected", "Worse answer", "rejected rejected_ids", "data.rejected"),
  ),
  format("messages", "A chat, as messages", role("messages", "Messages", "messages")),
  format("sharegpt", "A chat, as in ShareGPT", role("turns", "Conversation", "conversations"), SYSTEM),
  format(
    "alpaca",
    "An instruction, as in Alpaca",
    role("instruction", "Instruction", "instruction"),
    role("input", "Input", "input"),
    ANSWER,
    SYSTEM,
  ),
  format(
    "prompt_answer",
    "A prompt and its answer",
    optional(role("context", "Context", "context")),
    PROMPT,
    ANSWER,
    SYSTEM,
  ),
  { id: "class", label: "A text and its class", settings: { "objective.name": "classification" }, roles: LABELLED },
  { id: "number", label: "A text and a number", settings: { "objective.name": "regression" }, roles: LABELLED },
  format("text", "A text to learn from", role("text", "Text", "text")),
];

/** @type {Kind[]} */
const KINDS = [
  ...GUESSED_KINDS,
  {
    id: "prompts",
    label: "A prompt to complete, for a reward",
    settings: { "objective.name": "grpo" },
    roles: [
      { ...PROMPT, names: [...PROMPT.names, "problem", "messages"] },
      optional({ ...ANSWER, label: "Expected answer" }),
      SYSTEM,
    ],
  },
  {
    id: "unpaired",
    label: "An answer and whether it is good",
    settings: { "objective.name": "kto" },
    roles: [PROMPT, ANSWER, role("label", "Is good", "label", "data.label")],
  },
];

export const KINDS_BY_LABEL = KINDS.toSorted((a, b) => a.label.localeCompare(b.label));

const COLUMN_KEYS = [...new Set(KINDS.flatMap(({ roles }) => roles.map(({ key }) => key)))];

export const CHAIN_KEYS = ["data.parent", "data.id"];

/** The keys that say how one file is read, and mean nothing for another. */
export const MAPPING_KEYS = [...COLUMN_KEYS, "data.format", ...CHAIN_KEYS];

/** @param {Mapping} mapping */
export const kindOf = (mapping) => /** @type {Kind} */ (KINDS.find(({ id }) => id === mapping.kind));

/**
 * The roles that still need a column.
 * @param {Mapping} mapping
 */
export const missingRoles = (mapping) => kindOf(mapping).roles.filter((r) => !r.optional && !mapping.columns[r.id]);

/**
 * As the engine finds it.
 * @param {string[]} columns
 * @param {string} name
 */
export function findColumn(columns, name) {
  const plain = (/** @type {string} */ text) => text.trim().toLowerCase();
  return columns.find((column) => column === name) ?? columns.find((column) => plain(column) === plain(name));
}

/**
 * @param {string} kind
 * @param {string[]} columns
 * @returns {Mapping}
 */
export function guessColumns(kind, columns) {
  const named = (/** @type {string} */ name) => findColumn(columns, name);
  const { roles } = kindOf({ kind, columns: {} });
  return {
    kind,
    columns: Object.fromEntries(roles.map(({ id, names }) => [id, names.map(named).find(Boolean) ?? ""])),
  };
}

/** @param {string[]} columns */
export function guessMapping(columns) {
  const complete = GUESSED_KINDS.map(({ id }) => guessColumns(id, columns)).find(
    (guess) => missingRoles(guess).length === 0,
  );
  if (complete) return complete;
  if (columns.length === 1) return { kind: "text", columns: { text: columns[0] } };
  return guessColumns("prompt_answer", columns);
}

/**
 * @param {Mapping} mapping
 * @returns {Settings}
 */
export function settingsOf(mapping) {
  const { settings, roles } = kindOf(mapping);
  const chosen = roles.filter(({ id }) => mapping.columns[id]);
  const keys = [...Map.groupBy(chosen, ({ key }) => key)].map(([key, sharing]) => {
    const names = sharing.map(({ id }) => mapping.columns[id]);
    return [key, names.length > 1 || names[0].startsWith("[") ? listText(names) : names[0]];
  });
  // These formats would otherwise find a column named "system" by themselves.
  const findsSystem = ["alpaca", "sharegpt"].includes(mapping.kind);
  return { ...settings, ...(findsSystem && { "data.system": "none" }), ...Object.fromEntries(keys) };
}

/** @param {string | undefined} value */
function namesIn(value) {
  if (!value || value === "auto" || value === "none") return [];
  return itemsIn(value);
}

/** @param {Settings} settings */
export const columnsNamedIn = (settings) => COLUMN_KEYS.flatMap((key) => namesIn(settings[key]));

/**
 * The mapping that `settings` spell out, with guesses for what they leave open.
 * @param {Settings} settings
 * @param {string[]} columns
 */
export function mappingIn(settings, columns) {
  const kindBy = (/** @type {string} */ key) =>
    KINDS.find((kind) => key in kind.settings && kind.settings[key] === settings[key])?.id;
  const implied = settings["data.rejected"] ? "preference" : settings["data.answer"] && "prompt_answer";
  const kind = kindBy("objective.name") ?? kindBy("data.format") ?? implied;
  const mapping = kind ? guessColumns(kind, columns) : guessMapping(columns);
  for (const [key, roles] of Map.groupBy(kindOf(mapping).roles, (role) => role.key)) {
    if (!settings[key] || settings[key] === "auto") continue;
    const names = namesIn(settings[key]);
    const filled = names.length < roles.length && roles.length > 1 ? roles.filter((r) => !r.optional) : roles;
    for (const role of roles) mapping.columns[role.id] = findColumn(columns, names[filled.indexOf(role)] ?? "") ?? "";
  }
  return mapping;
}

/**
 * Whether rows of this kind can be trained with that objective.
 * @param {string | undefined} objective
 * @param {Mapping} mapping
 */
export function suits(objective, mapping) {
  const wantsPairs = ["dpo", "ipo", "hinge", "cpo", "simpo", "orpo"].includes(objective ?? "");
  const own = kindOf(mapping).settings["objective.name"] ?? "cross_entropy";
  if (mapping.kind === "preference") return wantsPairs;
  return objective === own || (objective === "distill" && ["cross_entropy", "grpo"].includes(own));
}
