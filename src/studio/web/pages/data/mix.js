// A mix: several sources, each with its own columns and weight. It lives in the draft, which every edit is saved to.
import { ask, isAbort, messageOf } from "../../lib/api.js";
import { arrange, fill, h, setText } from "../../lib/dom.js";
import { firstSettingsOf, loadDraft, saveDraft, withData } from "../../lib/draft.js";
import { sentence } from "../../lib/format.js";
import { columnsNamedIn, kindOf, MAPPING_KEYS, mappingIn, missingRoles, settingsOf, suits } from "../../lib/mapping.js";
import { isSourceKey, mixText, sourceOf } from "../../lib/mix.js";
import { go, href } from "../../lib/router.js";
import { belongsToTask, objectiveOf, presetOf, withPreset } from "../../lib/tasks.js";
import { card } from "../../ui/blocks.js";
import { button, field, iconButton } from "../../ui/controls.js";
import { confirmAction } from "../../ui/dialog.js";
import { loading, notice } from "../../ui/feedback.js";
import { icon } from "../../ui/icon.js";
import { manualLink } from "../../ui/manual-link.js";
import { withSuggestions } from "../../ui/menu.js";
import { changed, draftSettingsFor } from "./choices.js";
import { mappingForm } from "./mapping-form.js";
import { rowBrowser } from "./rows.js";
import { samplesPanel } from "./samples.js";
import { openSource } from "./source.js";

/** @import { Draft } from "../../lib/draft.js" */
/** @import { Mapping } from "../../lib/mapping.js" */
/** @import { MixSource } from "../../lib/mix.js" */
/** @import { Settings } from "../../lib/types.js" */
/** @import { Known } from "./samples.js" */

const LARGEST_WEIGHT = 1000;

/** @type {(settings: Settings, isWanted: (key: string) => boolean) => Settings} */
const only = (settings, isWanted) => Object.fromEntries(Object.entries(settings).filter(([key]) => isWanted(key)));

/**
 * @param {string[]} files
 * @returns {Promise<MixSource | null>}
 */
async function askForSource(files) {
  const input = h("input", { required: true, spellcheck: "false", value: files[0] });
  const suggestions = files.map((value) => ({ value, detail: "" }));
  const control = withSuggestions(input, "Data files to add", suggestions);
  const body = [field("File or Hub data set", control, "One of your files, or an id such as owner/name.")];
  const path = () => input.value.trim();
  const action = (/** @type {AbortSignal} */ closed) =>
    ask("/api/data/splits", { settings: { "data.train": path() } }, closed);
  const isGiven = await confirmAction({ title: "Add to the mix", body, verb: "Add", action });
  return isGiven ? { path: path(), weight: "1", settings: {} } : null;
}

/**
 * Asks for a second source. The draft's data becomes the first, with its columns.
 * @param {Draft} draft
 * @param {string[]} files
 */
export async function startMix(draft, files) {
  const second = await askForSource(files);
  if (!second) return;
  const settings = firstSettingsOf(draft);
  const mix = mixText([{ path: settings["data.train"], weight: "1", settings: only(settings, isSourceKey) }, second]);
  saveDraft(
    withData(draft, { ...only(settings, belongsToTask), "objective.name": objectiveOf(draft), "data.train": mix }),
  );
  go(href("data", { file: mix }));
}

/**
 * It changes `source`.
 * @param {MixSource} source
 * @param {Settings} shared What the recipe says for all sources.
 * @param {{onChange: () => void, onRemove: () => void}} listener
 * @param {AbortSignal} signal
 */
function sourceView(source, shared, { onChange, onRemove }, signal) {
  const name = source.path.replace(/^data\//, "");
  const weight = h("input", { inputmode: "decimal", value: source.weight });
  weight.addEventListener("change", () => {
    source.weight = weight.value.trim().replace(/^(\d*),(\d{1,2})$/, "$1.$2") || "1";
    onChange();
  });
  const body = h("div", "stack", loading("Reading the rows…"));
  const remove = iconButton("trash", `Remove ${name} from the mix`, onRemove);
  const head = h("header", "", h("h3", "", name), field("Weight", weight), remove);
  const element = h("div", { class: "mix-source", role: "group", "aria-label": name }, head, body);
  /** @type {Mapping | null} */
  let mapping = null;
  // A recipe may say more than the form can show, so it stands until the form is changed.
  let isFromForm = false;

  function remap() {
    isFromForm = true;
    const named = mapping ? only(settingsOf(mapping), isSourceKey) : {};
    source.settings = { ...only(source.settings, (key) => !MAPPING_KEYS.includes(key)), ...named };
    onChange();
  }

  /** @param {Node} status */
  function onWait(status) {
    mapping = null;
    fill(body, h("div", "fields narrow", opened.fields), status);
    onChange();
  }

  /** @param {{columns: string[]}} contents */
  function onRead({ columns }) {
    Object.assign(source.settings, opened.settings());
    const settings = { ...shared, ...source.settings };
    mapping = mappingIn(isFromForm ? only(shared, belongsToTask) : settings, columns);
    fill(body, mappingForm(columns, mapping, remap, opened.fields));
    const isSpeltOut = !isFromForm && (columnsNamedIn(settings).length > 0 || "data.format" in settings);
    (isSpeltOut ? onChange : remap)();
  }

  function obstacle() {
    if (!(Number(source.weight) > 0 && Number(source.weight) <= LARGEST_WEIGHT)) {
      return `Give ${name} a weight above 0, and at most ${LARGEST_WEIGHT}.`;
    }
    if (!mapping) return `The samples come once ${name} has been read.`;
    const [missing] = isFromForm ? missingRoles(mapping) : [];
    return missing ? `Choose a column of ${name} for “${missing.label}”.` : "";
  }

  const opened = openSource(source.path, { ...shared, ...source.settings }, { onWait, onRead }, signal);
  return { source, element, remove, obstacle, mapping: () => mapping };
}

/**
 * One run has one task, so all sources must be for the same.
 * @param {Mapping} mapping
 */
const taskOf = (mapping) => kindOf(mapping).settings["objective.name"] ?? (mapping.kind === "preference" ? "dpo" : "");

/**
 * @param {string} given
 * @param {MixSource[]} sources
 * @param {Known} known
 * @param {AbortSignal} signal
 * @param {(mix: string) => void} onSaved
 */
function editor(given, sources, known, signal, onSaved) {
  const start = "data.train" in draftSettingsFor(given) ? loadDraft() : withData(loadDraft(), { "data.train": given });
  const shared = firstSettingsOf(start);
  const text = () => mixText(views.map(({ source }) => source));
  const mappings = () => views.flatMap((view) => view.mapping() ?? []);

  function obstacle() {
    const own = views.map((view) => view.obstacle()).find(Boolean);
    const areAlike =
      new Set(mappings().map(taskOf)).size === 1 || mappings().every((one) => suits(shared["objective.name"], one));
    return own ?? (areAlike ? "" : "These sources are for different tasks. Change “Each row holds”, or remove one.");
  }

  /** @param {Settings} fields */
  function draftWith(fields) {
    const [mapping] = mappings();
    const keepsTask = !mapping || suits(shared["objective.name"] ?? "cross_entropy", mapping);
    const values = Object.entries(start.values).filter(([key]) => keepsTask || !belongsToTask(key));
    /** @type {Settings} */
    const task = keepsTask ? {} : { "objective.name": taskOf(mapping) };
    const draft = changed(
      { ...start, values: Object.fromEntries(values) },
      { ...fields, ...task, "data.train": text() },
    );
    return withPreset(draft, presetOf(start));
  }

  const list = h("div", "stack");
  const rows = rowBrowser(() => ({ ...shared, "data.train": text() }), signal);
  const rowsCard = card("Rows of the mix", rows.element);
  const blocked = h("p", { class: "help", "aria-live": "polite" });

  function onChange() {
    if (signal.aborted) return;
    arrange(
      list,
      views.map(({ element }) => element),
    );
    for (const view of views) view.remove.hidden = views.length === 1;
    setText(blocked, obstacle());
    samples.restart();
    rowsCard.hidden = views.some((view) => view.obstacle());
    if (rowsCard.hidden) return;
    rows.restart();
    saveDraft(samples.draft());
    onSaved(text());
  }

  /** @param {MixSource} source */
  function viewOf(source) {
    function onRemove() {
      views = views.filter((view) => view.source !== source);
      onChange();
      add.focus();
    }
    return sourceView(source, shared, { onChange, onRemove }, signal);
  }

  async function addSource() {
    const source = await askForSource(known.files.filter((file) => !views.some((view) => view.source.path === file)));
    if (!source) return;
    views.push(viewOf(source));
    onChange();
  }

  let views = sources.map(viewOf);
  const samples = samplesPanel({ draftWith, obstacle }, { ...known, splits: [] }, signal);
  const add = button([icon("plus"), "Add a source"], addSource);
  const help =
    "A weight says how often each row of a source is trained on: 2 is twice as often, and 0.5 half as often.";
  onChange();
  return [
    card(
      ["Mix", add, samples.train],
      h("p", "muted", help, " ", manualLink("data", "mixes", "More on mixes")),
      list,
      blocked,
    ),
    rowsCard,
    ...samples.cards,
  ];
}

/**
 * @param {string} mix As `data.train` has it.
 * @param {Known} known
 * @param {AbortSignal} signal
 * @param {(mix: string) => void} onSaved
 */
export function mixEditor(mix, known, signal, onSaved) {
  const element = h("div", "stack", card("Mix", loading("Reading the mix…")));
  ask("/api/data/sources", { settings: { "data.train": mix } }, signal).then(
    ({ sources }) => fill(element, editor(mix, sources.map(sourceOf), known, signal, onSaved)),
    (error) => isAbort(error) || fill(element, card("Mix", notice("bad", sentence(messageOf(error))))),
  );
  return element;
}
