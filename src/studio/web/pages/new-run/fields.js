// The form's cards: the choices that have names, and a field for every key.
import { h, setText } from "../../lib/dom.js";
import { href } from "../../lib/router.js";
import {
  METHODS,
  methodOf,
  PRESETS,
  presetOf,
  TASKS,
  taskOf,
  withMethod,
  withPreset,
  withTask,
} from "../../lib/tasks.js";
import { card } from "../../ui/blocks.js";
import { button } from "../../ui/controls.js";
import { optionGroup } from "./options.js";
import { moreSettings } from "./sections.js";
import { settingField } from "./setting-field.js";

/** @import { Draft } from "../../lib/draft.js" */
/** @import { Key } from "../../lib/types.js" */
/** @import { Suggestion } from "../../ui/menu.js" */
/** @import { SettingField } from "./setting-field.js" */

/**
 * @typedef {object} Listener
 * @property {(name: string) => void} onEdit A field has written its value into the draft.
 * @property {(draft: Draft) => void} onChoice A choice asks for this draft instead.
 * @property {() => Promise<unknown>} onBrowse
 */

/** The parts of a request that are not recipe keys, described as if they were. */
const LAUNCH_KEYS = [
  {
    name: "nproc",
    label: "Processes",
    help: "They share one copy of the model, and are also called ranks. On GPUs, one for each.",
    manual: "sharding#ranks",
  },
  {
    name: "replicas",
    label: "Replicas",
    help: "Copies that train together. With two or more, the others go on when one fails.",
    manual: "fault-tolerance#replicas",
  },
  {
    name: "name",
    label: "Name",
    help: "Left empty, it is made from the model and the data.",
    manual: "studio#the-workspace",
    type: "name",
    default: "",
  },
].map((key) => ({ section: "processes", type: "integer", default: "1", accepts: "", choices: [], ...key }));

/** For the first screen, in place of the recipe's help, which is written for the command line. */
const PLAIN_HELP = new Map([
  ["model", "The model to start from: a name on the Hugging Face Hub, or a folder or run here."],
  ["data.train", "The examples to learn from: a file here, or a data set on the Hub."],
  ["data.validation", "Rows held out to test the model on: 0.1 is a tenth of them. Or name a file."],
  ["objective.reward", "auto checks each attempt against the row's expected answer."],
  ["objective.max_tokens", "In tokens, of which a word has one or two. Shorter is faster."],
  ["objective.teacher", "A larger model with the same vocabulary."],
  ["lora.rank", "The size of the add-on. Larger can learn more, and 0 trains all weights."],
  ["train.epochs", "How many times it reads all the rows."],
  ["train.steps", "How many times it updates the model. If set, it wins over Epochs."],
  ["optimizer.lr", "How far each step moves the model. If the loss jumps about, lower it."],
  ["train.batch", "How many rows each step learns from."],
  ["data.max_length", "In tokens. Longer samples are cut."],
]);

const TASK_KEYS = TASKS.flatMap(({ keys = [] }) => keys);

/** @param {SettingField[]} fields */
const grid = (fields, look = "") => h("div", `fields ${look}`, ...fields.map(({ element }) => element));

/**
 * @param {Draft} draft
 * @param {(name: string) => void} onEdit
 */
function launchFields(draft, onEdit) {
  return LAUNCH_KEYS.map((key) => {
    const name = /** @type {"name" | "nproc" | "replicas"} */ (key.name);
    /** @param {string[]} values */
    function onChange([value = ""]) {
      draft[name] = value;
      onEdit(name);
    }
    return settingField(key, { values: [draft[name]], isSingle: true, onChange });
  });
}

/**
 * @param {Draft} draft The fields write into it.
 * @param {Key[]} keys
 * @param {Record<string, Suggestion[]>} suggestions
 * @param {Listener} listener
 */
export function formCards(draft, keys, suggestions, { onEdit, onChoice, onBrowse }) {
  const dataLink = h("a");
  const stepsNote = h("strong");
  const extras = new Map([
    ["data.train", dataLink],
    ["train.epochs", stepsNote],
  ]);
  const recipeFields = keys.map((key) =>
    settingField(
      { ...key, help: PLAIN_HELP.get(key.name) ?? key.help },
      {
        values: draft.values[key.name] ?? [],
        suggestions: suggestions[key.name],
        extra: extras.get(key.name),
        onChange(values) {
          draft.values[key.name] = values;
          onEdit(key.name);
        },
      },
    ),
  );
  const fields = [...launchFields(draft, onEdit), ...recipeFields];
  const unplaced = new Set(fields);
  /** @param {string[]} names */
  const take = (names) =>
    names.flatMap((name) => fields.filter((one) => one.key.name === name && unplaced.delete(one)));

  const task = optionGroup("Task", "studio#tasks", TASKS, (id) => onChoice(withTask(draft, id)));
  const method = optionGroup("Method", "studio#methods", METHODS, (id) => onChoice(withMethod(draft, id)));
  const preset = optionGroup("Preset", "studio#presets", PRESETS, (id) => onChoice(withPreset(draft, id)));
  const taskFields = take(TASK_KEYS);
  const taskGrid = grid(taskFields);
  const common = keys.filter((key) => key.common).sort((a, b) => Number(a.common) - Number(b.common));
  const gridHint = h("span", "help", "Press + to try several values: each combination becomes a run.");
  const cards = [
    card("What to learn", grid(take(["data.train", "data.validation"])), task.element, taskGrid),
    card(["Which model, and how", button("Browse models", onBrowse)], grid(take(["model"]), "single"), method.element),
    card(
      ["How thoroughly", gridHint],
      preset.element,
      grid(take([...common.map(({ name }) => name), "name"]), "narrow"),
    ),
  ];
  const more = moreSettings([...unplaced]);

  /** Shows what follows from the draft, outside the fields' own values. */
  function refresh() {
    const { id, keys: asked = [] } = taskOf(draft);
    task.show(id);
    method.show(methodOf(draft));
    preset.show(presetOf(draft));
    for (const field of taskFields) field.element.hidden = !asked.includes(field.key.name) && !field.isSet();
    taskGrid.hidden = taskFields.every(({ element }) => element.hidden);
    more.countChanges();
    const [file] = draft.values["data.train"] ?? [];
    dataLink.href = href("data", file ? { file } : undefined);
    setText(dataLink, file ? "See its columns and samples" : "Upload a file, or try a sample");
    const steps = draft.values["train.epochs"]?.length ? draft.values["train.steps"]?.join(" or ") : "";
    setText(stepsNote, steps ? `No effect now, as Steps is ${steps}.` : "");
  }

  /** @param {Draft["values"]} values Take the place of the draft's. */
  function replace(values) {
    const before = draft.values;
    draft.values = values;
    for (const field of recipeFields) {
      const [old = [], now = []] = [before[field.key.name], values[field.key.name]];
      if (JSON.stringify(old) !== JSON.stringify(now)) field.show(now);
    }
  }

  refresh();
  return { cards: [...cards, more.element], fields, reveal: more.reveal, refresh, replace };
}
