// The settings that few runs need, folded away by section and searchable.
import { h, setText } from "../../lib/dom.js";
import { heading } from "../../lib/format.js";
import { card } from "../../ui/blocks.js";

/** @import { SettingField } from "./setting-field.js" */

const TITLES = new Map([
  ["processes", ["Processes", "Several GPUs, or copies that survive a failure"]],
  ["", ["General", "Revision, seed and device"]],
  ["data", ["Data", "Columns, templates and order"]],
  ["train", ["Training", "Steps, precision and validation"]],
  ["objective", ["Objective", "Rewards, teachers, preferences and classes"]],
  ["optimizer", ["Optimizer", "Schedule, warm-up and decay"]],
  ["lora", ["LoRA", "Adapters, DoRA and 4-bit weights"]],
  ["eval", ["Evaluation", "Scores of written answers"]],
  ["report", ["Trackers", "MLflow and Weights & Biases"]],
  ["parallel", ["Memory and sharding", "Offload and limits"]],
  ["checkpoint", ["Checkpoints", "How often to save"]],
  ["fault_tolerance", ["Fault tolerance", "Lighthouse and timeouts"]],
]);

/**
 * @param {string} name
 * @param {SettingField[]} fields
 */
function section(name, fields) {
  const [title, hint] = TITLES.get(name) ?? [heading(name), ""];
  const count = h("span", "badge running plain");
  const summary = h("summary", "", h("strong", "", title), h("span", "help", hint), count);
  const grid = h("div", "fields", ...fields.map(({ element }) => element));
  return { element: h("details", "section", summary, grid), fields, count };
}

/** @param {SettingField[]} fields */
export function moreSettings(fields) {
  const groups = Map.groupBy(fields, ({ key }) => key.section);
  const sections = [...groups].map(([name, members]) => section(name, members));
  const search = h("input", { type: "search", placeholder: "Search settings", "aria-label": "Search settings" });
  const noMatch = h("p", { class: "muted", hidden: true }, "No other setting matches. The common ones are above.");

  function filter() {
    const words = search.value.toLowerCase().split(" ").filter(Boolean);
    for (const { key, element } of fields) {
      element.hidden = !words.every((word) => `${key.name} ${key.label} ${key.help}`.toLowerCase().includes(word));
    }
    for (const { element, fields: members } of sections) {
      element.hidden = members.every((member) => member.element.hidden);
      element.open = words.length > 0;
    }
    noMatch.hidden = sections.some(({ element }) => !element.hidden);
  }
  search.addEventListener("input", filter);

  function countChanges() {
    for (const { fields: members, count } of sections) {
      const changed = members.filter((member) => member.isSet()).length;
      count.hidden = changed === 0;
      setText(count, `${changed} changed`);
    }
  }
  countChanges();

  /** @param {SettingField} field */
  function reveal(field) {
    const home = sections.find(({ fields: members }) => members.includes(field));
    if (!home) return;
    home.element.open = true;
    home.element.hidden = false;
    field.element.hidden = false;
  }

  const list = h("div", "", ...sections.map(({ element }) => element));
  return { element: card(["More settings", search], list, noMatch), countChanges, reveal };
}
