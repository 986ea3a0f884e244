// What the model wrote for some steps' prompts, and what each completion earned.
import { arrange, fill, h, ifChanged, setText } from "../../lib/dom.js";
import { figure, whole } from "../../lib/format.js";
import { table } from "../../ui/blocks.js";
import { emptyState } from "../../ui/feedback.js";
import { stepBrowser } from "./step-browser.js";

/** @import { Child } from "../../lib/dom.js" */
/** @import { Completion, Completions, Group, RunDetails } from "../../lib/types.js" */
/** @import { TabMaker } from "./page.js" */

const GROUPS_A_PAGE = 4;

/** @param {RunDetails} run */
export function samplesCompletions(run) {
  return run.objective === "grpo" || (run.resolved ?? run.settings)["objective.answers"] === "student";
}

const numberOf = (/** @type {number | null | undefined} */ value) =>
  Number.isInteger(value) ? whole(value) : figure(value);

/** @param {Completion} completion */
function advantageOf({ advantage = 0 }) {
  return h("span", advantage > 0 ? "gain" : "muted", advantage > 0 && "+", numberOf(advantage));
}

/** @param {Group["prompt"]} prompt */
function promptText(prompt) {
  if (typeof prompt === "string") return prompt;
  const textOf = (/** @type {unknown} */ content) => (typeof content === "string" ? content : JSON.stringify(content));
  return prompt.map(({ role, content }) => `${prompt.length > 1 ? `${role}: ` : ""}${textOf(content)}`).join("\n\n");
}

/**
 * @param {Completion[]} completions
 * @returns {[string, (completion: Completion) => Child | Child[]][]}
 */
function columnsOf(completions) {
  const names = [...new Set(completions.flatMap(({ rewards }) => Object.keys(rewards ?? {})))];
  /** @type {ReturnType<typeof columnsOf>} */
  const parts = names.map((name) => [name, ({ rewards }) => numberOf(rewards?.[name])]);
  /** @type {ReturnType<typeof columnsOf>} */
  const scores = [
    ["Reward", ({ reward }) => h("strong", "", numberOf(reward))],
    ...(parts.length > 1 ? parts : []),
    ["Advantage", advantageOf],
  ];
  return [
    ["Completion", ({ completion }) => h("div", "prediction", completion)],
    ...(completions.some((completion) => "reward" in completion) ? scores : []),
    ["Tokens", ({ tokens, cut_off }) => [cut_off && h("span", "help", "cut off at "), whole(tokens)]],
  ];
}

/**
 * @param {Group} group
 * @param {number} index
 */
function groupView({ prompt, expected, completions }, index) {
  const columns = columnsOf(completions);
  const bestFirst = completions.toSorted((a, b) => (b.advantage ?? 0) - (a.advantage ?? 0));
  const rows = bestFirst.map((completion) => columns.map(([, write]) => write(completion)));
  const hasNoSignal = completions.every(({ advantage }) => advantage === 0);
  const part = (/** @type {string} */ name, /** @type {string} */ text) =>
    h("div", "", h("h2", "help", name), h("div", "prediction", text));
  const headings = columns.map(([title]) => title);
  return h(
    "article",
    "card completions",
    h("header", "", part("Prompt", promptText(prompt)), expected && part("Expected", expected)),
    table(`Completions of prompt ${index + 1}`, headings, rows),
    hasNoSignal && h("p", "help", "No completion earned more than another, so this group gave no signal."),
  );
}

/** @type {TabMaker} */
export function completionsTab(context) {
  const describe = (/** @type {number} */ at) => `Step ${whole(at)}`;
  const browser = stepBrowser(context, { what: "completions", items: "prompts", size: GROUPS_A_PAGE, describe });
  const [element, note, groups] = [h("div"), h("p", "muted"), h("div", "stack")];
  const content = h("div", "stack", browser.element, note, groups);
  const none = emptyState("No completions yet", "A run that samples keeps those of some of its steps.");
  const showGroups = ifChanged((/** @type {Group[]} */ all) => fill(groups, all.map(groupView)));
  return {
    element,
    async update() {
      /** @type {Completions} */
      const answer = await browser.load();
      setText(note, `What the model wrote in step ${whole(answer.step)}, and then learnt from.`);
      showGroups(answer.groups);
      arrange(element, [answer.steps.length > 0 ? content : none]);
    },
  };
}
