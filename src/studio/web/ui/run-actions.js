// What can be done to a run, in the table of runs and on its own page.
import { runUrl, send } from "../lib/api.js";
import { unlessHeldBack } from "../lib/connection.js";
import { h, set, setText } from "../lib/dom.js";
import { draftOf, saveDraft } from "../lib/draft.js";
import { go, href } from "../lib/router.js";
import { button, field } from "./controls.js";
import { confirmAction } from "./dialog.js";
import { toast } from "./feedback.js";
import { menuButton } from "./menu.js";
import { isActive } from "./run-status.js";

/** @import { Run, RunDetails } from "../lib/types.js" */
/** @import { MenuItem } from "./menu.js" */

/** They say what a run starts from, which for a further one is all in the earlier run's result. */
const STARTING_KEYS =
  /^(revision|lora\.(?!quantize|dropout).*|train\.from_scratch|checkpoint\.resume|data\.added_tokens)$/;

/**
 * Opens New run with settings from a run. It does not wait out an outage, since it replaces the draft.
 * @param {string} id
 * @param {string} ending Of the new run's name.
 * @param {(run: RunDetails) => Record<string, string>} settingsOf
 * @param {AbortSignal} [signal]
 */
async function draftFrom(id, ending, settingsOf, signal) {
  /** @type {RunDetails} */
  const run = await send("GET", runUrl(id), undefined, signal);
  const processes = { nproc: String(run.nproc ?? 1), replicas: String(run.replicas ?? 1) };
  saveDraft({ ...draftOf(settingsOf(run)), ...processes, name: `${run.name} ${ending}` });
  go(href("new"));
}

/**
 * @param {string} id
 * @param {Record<string, string>} changes
 * @param {AbortSignal} [signal]
 */
export function copyRun(id, changes = {}, signal = undefined) {
  return draftFrom(id, "copy", (run) => ({ ...run.settings, ...changes }), signal);
}

/** @param {string} id */
export async function trainFurther(id) {
  await draftFrom(id, "further", ({ settings, resolved, path }) => {
    const kept = Object.entries(settings).filter(([key]) => !STARTING_KEYS.test(key));
    const rank = resolved?.["lora.rank"] ?? "0";
    return { ...Object.fromEntries(kept), model: path, ...(rank !== "0" && { "lora.rank": rank }) };
  });
  toast("The new run starts from what this one has learnt. Give it new data, or keep the same.");
}

/** @param {Run} run */
function rename(run) {
  const name = h("input", { value: run.name, required: true, autocomplete: "off" });
  const action = () => send("PATCH", runUrl(run.id), { name: name.value.trim() });
  return confirmAction({ title: "Rename the run", body: [field("Name", name)], verb: "Rename", action });
}

/** @param {Run} run */
function kill(run) {
  const body = [h("p", "", "It ends at once without saving, and loses the steps since its last checkpoint.")];
  const action = () => send("POST", runUrl(run.id, "/stop"), { force: true });
  return confirmAction({ title: `Force “${run.name}” to stop?`, body, verb: "Force stop", isDangerous: true, action });
}

/**
 * What the run's state calls for. The first is the button, and the rest go into the menu.
 * @param {Run} run
 * @returns {MenuItem[]}
 */
function stateActions(run) {
  const stop = () => send("POST", runUrl(run.id, "/stop"), {});
  const resume = (/** @type {boolean} */ now) => () => send("POST", runUrl(run.id, "/resume"), { now });
  const force = { label: "Force stop…", action: () => kill(run) };
  switch (run.status) {
    case "queued":
      return [
        { label: "Start now", action: resume(true) },
        { label: "Take out of the queue", action: stop },
      ];
    case "starting":
    case "running":
      return [{ label: "Stop", action: stop }, force];
    case "stopping":
      return [force];
    case "stopped":
    case "failed":
      return [
        { label: run.status === "failed" ? "Try again" : "Resume", action: resume(false) },
        { label: "Start now, ahead of the queue", action: resume(true) },
      ];
    case "finished":
      return [];
  }
}

/**
 * A button for the likeliest action, and a menu with the others.
 * @param {{onChange: () => unknown, onDeleting?: () => unknown, onDeleted: () => unknown, look?: string}} options
 */
export function runActions({ onChange, onDeleting, onDeleted, look }) {
  /** @type {Run} */
  let run;
  /** @param {() => unknown} action */
  const thenRefresh = (action) => async () => {
    await action();
    await onChange();
  };

  async function remove() {
    const { id, name, path } = run;
    const text = ["This deletes ", h("code", "", path), " with its checkpoints and results. It cannot be undone."];
    /** @param {AbortSignal} closed */
    async function action(closed) {
      await unlessHeldBack(onDeleting?.());
      closed.throwIfAborted();
      return send("DELETE", runUrl(id));
    }
    const question = { title: `Delete “${name}”?`, body: [h("p", "", text)], verb: "Delete", isDangerous: true };
    if (!(await confirmAction({ ...question, action }))) return onChange();
    toast(`Deleted “${name}”.`);
    onDeleted();
  }

  const press = thenRefresh(() => stateActions(run)[0].action());
  const main = button("", press, look);
  // By the second click of a double one, the button may stand for something else.
  main.addEventListener("click", (event) => event.detail > 1 && event.stopImmediatePropagation(), { capture: true });
  const menu = menuButton("more", "More actions", () => [
    ...stateActions(run)
      .slice(1)
      .map(({ label, action }) => ({ label, action: thenRefresh(action) })),
    { label: "Rename…", action: thenRefresh(() => rename(run)) },
    { label: "Copy to a new run", action: () => copyRun(run.id) },
    ...(run.has_weights ? [{ label: "Train further", action: () => trainFurther(run.id) }] : []),
    ...(isActive(run) ? [] : [{ label: "Delete…", isDangerous: true, action: remove }]),
  ]);

  /** @param {Run} now */
  function update(now) {
    run = now;
    const [first] = stateActions(run);
    if (!first && document.activeElement === main) menu.focus({ preventScroll: true });
    main.hidden = !first;
    setText(main, first?.label ?? "");
    set(menu, { "aria-label": `More actions for ${run.name}` });
  }
  return { element: h("div", "run-actions", main, menu), update };
}
