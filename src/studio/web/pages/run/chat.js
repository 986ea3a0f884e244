import { get, readTable } from "../../lib/api.js";
import { arrange, fill, h, ifChanged, newId, set, setText } from "../../lib/dom.js";
import { guessMapping } from "../../lib/mapping.js";
import { button, field, form, optionsOf, submitButton } from "../../ui/controls.js";
import { emptyState } from "../../ui/feedback.js";
import { conversation } from "./conversation.js";
import { savedChat } from "./saved-chat.js";

/** @import { DataFile, Run, RunDetails } from "../../lib/types.js" */
/** @import { TabMaker } from "./page.js" */

const EXAMPLES = 3;
const [BASE, NOBODY] = ["base", "nobody"];
const SAMPLING = [
  {
    name: "temperature",
    label: "Temperature",
    limits: { min: 0, placeholder: "0" },
    help: "0 takes the likeliest word.",
  },
  { name: "top_p", label: "Top p", limits: { min: 0, max: 1, placeholder: "1" }, help: "Lower drops unlikely words." },
  {
    name: "top_k",
    label: "Top k",
    limits: { min: 0, step: 1, placeholder: "all" },
    help: "How many words are in the draw.",
  },
  {
    name: "repetition_penalty",
    label: "Repetition penalty",
    limits: { min: 0, placeholder: "1" },
    help: "Above 1 repeats less.",
  },
  { name: "max_tokens", label: "Longest answer", limits: { min: 1, step: 1, placeholder: "256" }, help: "In tokens." },
];

/**
 * Prompts from the first rows of the run's data, if that is still a file of the workspace.
 * @param {RunDetails} run
 */
async function examplesOf(run) {
  /** @type {{files: DataFile[]}} */
  const { files } = await get("/api/files");
  if (!files.some(({ path }) => path === run.data)) return [];
  const { columns, rows } = await readTable({ ...run.settings, "data.train": run.data ?? "" });
  const guess = guessMapping(columns).columns;
  const isPlain = ["prompt_answer", "preference"].includes(run.settings["data.format"]);
  const at = columns.indexOf((isPlain && run.settings["data.prompt"]) || guess.prompt || guess.instruction);
  return at < 0 ? [] : [...new Set(rows.map((row) => row[at]))].filter(Boolean).slice(0, EXAMPLES);
}

const ESCAPES = new Map([
  ["n", "\n"],
  ["t", "\t"],
  ["r", "\r"],
  ["\\", "\\"],
]);

/** @param {string} text As in a recipe. */
const unescaped = (text) => text.replace(/\\(.)/g, (whole, letter) => ESCAPES.get(letter) ?? whole);

/**
 * Who may answer beside the run, the likeliest first.
 * @param {RunDetails} run
 * @param {Run[]} runs
 * @returns {[string, string][]}
 */
function partnersOf(run, runs) {
  const hasBase = (run.resolved ?? run.settings)["train.from_scratch"] !== "true";
  /** @type {[string, string][]} */
  const others = runs.filter(({ id, can_chat }) => can_chat && id !== run.id).map(({ id, name }) => [id, name]);
  /** @type {[string, string]} */
  const nobody = [NOBODY, "No other model"];
  return hasBase ? [[BASE, "The model that it started from"], ...others, nobody] : [nobody, ...others];
}

/**
 * @param {RunDetails} run
 * @param {[string, string]} partner
 */
function speakersOf({ id, name, resolved }, [partner, label]) {
  const tuned = { model: id, label: "Tuned model" };
  if (partner === NOBODY) return [tuned];
  const start = (resolved?.["lora.init"] ?? "none") === "none" ? "Base model" : "Before this run";
  if (partner === BASE) return [{ model: `${id}:base`, label: start }, tuned];
  return [
    { model: partner, label },
    { model: id, label: name },
  ];
}

/**
 * @param {RunDetails} run
 * @param {string} key
 */
function chat({ settings: given, resolved }, key) {
  const talk = conversation();
  const { state, save } = savedChat(key);
  /** @type {{stopper: AbortController, done: Promise<void>} | null} */
  let answering = null;

  const numbers = SAMPLING.map(({ limits }) => h("input", { type: "number", step: "any", ...limits }));
  const trainedWith = (resolved ?? given)["data.system_prompt"] ?? "none";
  const system = h(
    "textarea",
    { rows: 1, placeholder: "The model’s own" },
    trainedWith !== "none" && unescaped(trainedWith),
  );
  const fields = SAMPLING.map(({ label, help }, i) => field(label, numbers[i], help));
  const settings = h(
    "div",
    { class: "fields sampling", hidden: true },
    fields,
    field("System text", system, "Opens the chat."),
  );
  const toggle = button("Sampling settings", () => showSettings(settings.hidden), "small");
  /** @param {boolean} isShown */
  function showSettings(isShown) {
    settings.hidden = !isShown;
    set(toggle, { "aria-expanded": String(isShown) });
  }
  showSettings(false);
  settings.addEventListener("invalid", () => showSettings(true), { capture: true });

  const message = h("textarea", { rows: 1, placeholder: "Write a message", "aria-label": "Message" });
  const submit = submitButton("Send");
  const examples = h("div", "examples");
  const opening = emptyState("Ask both models the same thing", "Their answers stand side by side. See what changed.");
  opening.append(examples);

  const inputs = { ...Object.fromEntries(SAMPLING.map(({ name }, i) => [name, numbers[i]])), system, message };
  for (const [name, input] of Object.entries(inputs)) {
    input.value = state.inputs[name] ?? input.value;
    input.addEventListener("input", () => {
      state.inputs[name] = input.value;
    });
  }

  const partner = h("select", { id: newId() });
  /** @type {import("./conversation.js").Speaker[]} */
  let speakers = [];
  /** @type {(chosen: string) => typeof speakers} */
  let speakersWith = () => [];

  /** Shows the conversation with the chosen partner. */
  function reopen() {
    answering?.stopper.abort();
    speakers = speakersWith(partner.value);
    state.turns[partner.value] ??= [];
    talk.open(speakers, state.turns[partner.value]);
    opening.hidden = state.turns[partner.value].length > 0;
  }
  const reopenIfChanged = ifChanged((/** @type {typeof speakers} */ _speakers) => reopen());
  /** @param {string} [chosen] */
  function choose(chosen = state.partner) {
    state.partner = chosen;
    if (chosen) partner.value = chosen;
    if (partner.selectedIndex < 0) partner.selectedIndex = 0;
    reopenIfChanged(speakersWith(partner.value));
  }
  partner.addEventListener("change", () => choose(partner.value));
  const listPartners = ifChanged((/** @type {[string, string][]} */ all) => fill(partner, optionsOf(all)));

  /**
   * @param {RunDetails} run
   * @param {Run[]} runs
   * @param {string} [wanted]
   */
  function update(run, runs, wanted) {
    const partners = partnersOf(run, runs);
    speakersWith = (chosen) => speakersOf(run, partners.find(([id]) => id === chosen) ?? partners[0]);
    listPartners(partners);
    choose(wanted);
  }

  /** Another run was trained with a system text of its own, which it gets by itself. */
  function systemTexts() {
    const isForOthers = system.value !== system.defaultValue || [BASE, NOBODY].includes(partner.value);
    return speakers.map((_, i) => (isForOthers || i > 0 ? system.value : ""));
  }

  function send() {
    const prompt = message.value.trim();
    if (!prompt) return message.focus();
    const given = SAMPLING.flatMap(({ name }, i) => (numbers[i].value ? [[name, numbers[i].valueAsNumber]] : []));
    const stopper = new AbortController();
    message.value = state.inputs.message = "";
    opening.hidden = true;
    setText(submit, "Stop");
    const options = { systems: systemTexts(), sampling: Object.fromEntries(given), signal: stopper.signal };
    const done = talk.say(prompt, options).then(() => {
      answering = null;
      setText(submit, "Send");
      save();
    });
    answering = { stopper, done };
  }

  async function clear() {
    answering?.stopper.abort();
    await answering?.done;
    delete state.turns[partner.value];
    reopen();
    save();
  }

  const sendOrStop = () => (answering ? answering.stopper.abort() : send());
  const element = form(
    { class: "card chat" },
    sendOrStop,
    h("div", "partner", h("label", { for: partner.id }, "Compare with"), partner),
    settings,
    opening,
    talk.element,
    h("div", "composer", message, submit),
  );
  message.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!answering) element.requestSubmit(submit);
  });

  const offer = ifChanged((/** @type {string[]} */ prompts) => {
    const use = (/** @type {string} */ prompt) => () => {
      message.value = prompt;
      message.focus();
      element.requestSubmit(submit);
    };
    fill(examples, ...prompts.map((prompt) => button(h("span", "", prompt), use(prompt), "small")));
  });
  return {
    element,
    tools: h("div", "row", toggle, button("Clear", clear, "small")),
    offer,
    update,
    follow: talk.follow,
  };
}

/** @type {Map<string, ReturnType<typeof chat>>} */
const chats = new Map();

/**
 * A conversation outlasts a visit to another tab or page, but not its run: a later one may take the id.
 * @param {RunDetails} run
 */
function chatOf(run) {
  const key = `${run.id} ${run.created}`;
  const view = chats.get(key) ?? chat(run, key);
  chats.set(key, view);
  return view;
}

/** @type {TabMaker} */
export function chatTab({ run: opened, signal, query }) {
  let wanted = query?.get("with") ?? undefined;
  // Or a reload would undo a later choice.
  if (wanted) history.replaceState(null, "", location.hash.split("?")[0]);
  /** @type {Run[] | undefined} */
  let runs;
  const view = chatOf(opened);
  const element = h("div");
  const notYet = emptyState(
    "There is nothing to chat with yet",
    "Chat opens once the run has saved a checkpoint: when it finishes, or when you stop it.",
  );
  const never = emptyState(
    "This model does not chat",
    "It gives a class or a number for a text. Use it to label a file.",
  );
  /** @type {RunDetails} */
  let newest;
  // Examples are a courtesy, so a file that can no longer be read is no error here.
  const offerExamples = ifChanged(() => examplesOf(newest).then(view.offer, () => view.offer([])));
  return {
    element,
    tools: view.tools,
    async update(run) {
      newest = run;
      if (run.can_chat) {
        runs ??= /** @type {{runs: Run[]}} */ (await get("/api/runs", signal)).runs;
        view.update(run, runs, wanted);
        wanted = undefined;
      }
      view.tools.hidden = !run.can_chat;
      const wasAway = !view.element.isConnected;
      arrange(element, [run.can_chat ? view.element : run.has_weights ? never : notYet]);
      // An element forgets how far it was scrolled when it leaves the page.
      if (wasAway) view.follow();
      if (run.can_chat) offerExamples();
    },
  };
}
