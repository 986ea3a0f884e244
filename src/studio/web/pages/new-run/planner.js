// How long the run will take, whether it fits in memory, and what takes the room.
import { ask } from "../../lib/api.js";
import { fill, h, set, setText } from "../../lib/dom.js";
import { bytes, compact, sentence } from "../../lib/format.js";
import { oneAtATime } from "../../lib/pacing.js";
import { card, definitions } from "../../ui/blocks.js";
import { optionsOf } from "../../ui/controls.js";
import { loading, notice } from "../../ui/feedback.js";
import { foldedNotes, warningsIn } from "./messages.js";
import { timeOf, timeView } from "./time.js";

/** @import { Plan, RunRequest, Settings } from "../../lib/types.js" */

const PURPOSES = [
  ["weights", "Weights", "The model itself"],
  ["gradients", "Gradients", "How each trained weight should change"],
  ["optimizer", "Optimizer", "What the optimizer remembers of each trained weight"],
  ["activations", "Activations", "What the model computes from the samples"],
  ["transfers", "Transfers", "Buffers between processes, devices and the disk"],
  ["workspace", "Workspace", "Scratch space for the arithmetic"],
  ["cache", "Cache", "Keys and values of the texts that are sampled at once"],
  ["held", "Held weights", "Whole or 8-bit copies of the weights, for sampling"],
  ["program", "Program", "shardtune, its libraries and the samples"],
].map(([name, label, hint], i) => ({ name, label, hint, colour: { held: 8, program: 7 }[name] ?? i }));

/** @param {Plan} plan */
function memoryOf(plan) {
  const isOnGpu = plan.peak_device_bytes > 0;
  const peak = isOnGpu ? plan.peak_device_bytes : plan.peak_host_bytes;
  return { isOnGpu, peak, parts: isOnGpu ? plan.device_bytes : plan.host_bytes, limit: plan.memory_limit_bytes };
}

/** @param {Plan} plan */
function memoryBar(plan) {
  const { peak, parts, limit } = memoryOf(plan);
  const used = PURPOSES.filter(({ name }) => parts[name] > 0);
  const segments = used.map(({ name, label, colour }) => {
    const segment = h("div", { class: `colour-${colour}`, title: `${label}: ${bytes(parts[name])}` });
    segment.style.flexGrow = String(parts[name] / 2 ** 10);
    return segment;
  });
  const filled = h("div", "filled", segments);
  filled.style.width = `${(100 * peak) / Math.max(peak, limit)}%`;
  const excess = peak > limit && h("div", { class: "excess", title: "Beyond the limit" });
  if (excess) excess.style.left = `${(100 * limit) / peak}%`;
  const text = `${bytes(peak)} of ${bytes(limit)}`;
  const range = { "aria-valuemin": 0, "aria-valuemax": Math.max(peak, limit), "aria-valuenow": peak };
  const meter = { class: "memory-bar", role: "meter", "aria-label": "Memory", "aria-valuetext": text, ...range };

  const largest = Math.max(...used.map(({ name }) => parts[name]));
  const rows = used.map(({ name, label, hint, colour }) => {
    const share = h("div", `share colour-${colour}`);
    share.style.width = `${(100 * parts[name]) / largest}%`;
    const swatch = h("span", `swatch colour-${colour}`);
    return h("li", { title: hint }, swatch, label, h("div", "", share), h("span", "", bytes(parts[name])));
  });
  return [h("div", meter, filled, excess), h("ul", "purposes", rows)];
}

/**
 * @param {Plan} plan
 * @param {boolean} hasRanks Whether there is more than one process.
 */
function planView(plan, hasRanks) {
  const { isOnGpu, peak, limit } = memoryOf(plan);
  const { layout } = plan;
  const savings = [
    hasRanks && layout["parallel.sharding"] !== "no_shard" && "sharding",
    layout["train.recompute"] === "true" && "recomputing",
    layout["parallel.offload_activations"] !== "none" && `activations to ${layout["parallel.offload_activations"]}`,
    layout["parallel.offload"] !== "none" && `offload to ${layout["parallel.offload"]}`,
  ].filter(Boolean);
  /** @type {[string, string][]} */
  const facts = [
    ["Trained weights", compact(plan.trained_parameters)],
    ["Disk", bytes(plan.disk_bytes)],
    ["Computes in", `${layout["train.precision"]} on the ${isOnGpu ? "GPU" : "CPU"}`],
  ];
  if (isOnGpu) facts.push(["Main memory", bytes(plan.peak_host_bytes)]);
  if (savings.length > 0) facts.push(["Saves memory by", savings.join(", ")]);
  const available = ` of ${bytes(limit)}${isOnGpu ? " on the GPU" : ""}${hasRanks ? " for each process" : ""}`;
  return [
    h("p", "peak", h("strong", "", bytes(peak)), h("span", "muted", available)),
    ...memoryBar(plan),
    !plan.fits && notice("bad", sentence(plan.obstacle ?? "it does not fit")),
    definitions("facts", facts),
    ...warningsIn(plan.messages),
  ];
}

/**
 * @param {AbortSignal} signal
 * @param {(error: unknown) => void} onOutcome Gets why the planner refuses the settings, and null once it does not.
 */
export function planner(signal, onOutcome) {
  /** @type {{name: string, settings: Settings}[]} */
  let runs = [];
  /** @type {Pick<RunRequest, "nproc" | "replicas">} */
  let processes = { nproc: 1, replicas: 1 };
  let planned = "";
  /** @type {Map<string, Plan>} Of the runs of a grid, by request. */
  const plans = new Map();
  /** @type {Plan | null} */
  let shown = null;
  const time = h("div", { class: "fading", role: "status" }, timeView(null));
  const verdict = h("span", { role: "status" });
  const brief = h("span", "brief");
  const which = h("select", { "aria-label": "Run of the grid to plan", hidden: true, onchange: () => load() });
  const body = h("div", "stack fading", loading("Planning…"));
  const notes = foldedNotes("The planner’s notes");

  /**
   * @param {string} text
   * @param {string} look
   * @param {string} detail
   */
  function showVerdict(text, look = "", detail = "") {
    set(verdict, { class: look && `badge ${look}` });
    setText(verdict, text);
    setText(brief, text + detail);
  }

  /** @param {Plan[]} all */
  function judge(all) {
    const misfits = all.filter(({ fits }) => !fits).length;
    const look = misfits > 0 ? "failed" : "finished";
    if (all.length > 1) return showVerdict(misfits > 0 ? `No room for ${misfits} of ${all.length}` : "All fit", look);
    const { peak, limit } = memoryOf(all[0]);
    const detail = timeOf(all[0]) ? `, and takes ${timeOf(all[0])}` : `: ${bytes(peak)} of ${bytes(limit)}`;
    showVerdict(misfits > 0 ? "Does not fit" : "Fits", look, detail);
  }

  /**
   * @param {Plan | null} plan
   * @param {Parameters<typeof fill>[1]} content
   */
  function show(plan, content) {
    shown = plan;
    showVerdict("");
    for (const part of [time, body]) set(part, { "aria-busy": null });
    fill(time, timeView(plan));
    fill(body, content);
    notes.update(plan?.messages ?? []);
  }

  /** @param {object} request */
  async function planOf(request) {
    const key = JSON.stringify(request);
    /** @type {Plan} */
    const plan = plans.get(key) ?? (await ask("/api/plan", request, signal));
    plans.set(key, plan);
    return plan;
  }

  const load = oneAtATime(async (isStale) => {
    const [requests, chosen] = [runs.map(({ settings }) => ({ settings, ...processes })), Number(which.value)];
    const wanted = JSON.stringify([requests, chosen]);
    if (wanted === planned) return;
    planned = "";
    for (const key of plans.keys()) if (!wanted.includes(key)) plans.delete(key);
    const request = requests[chosen];
    if (!request) return showNoPlan(null);
    for (const part of [time, body]) set(part, { "aria-busy": "true" });
    const plan = await planOf(request);
    show(plan, planView(plan, Number(request.nproc) * Number(request.replicas) > 1));
    if (requests.length > 1) showVerdict("Planning the others…", "queued");
    const all = [];
    for (const each of requests) {
      if (isStale()) return;
      all.push(await planOf(each));
    }
    judge(all);
    planned = wanted;
    onOutcome(null);
  }, showNoPlan);

  /** @param {unknown} error */
  function showNoPlan(error) {
    show(null, h("p", "muted", "Once the settings are in order, this shows whether the run fits."));
    if (error) setText(brief, "A setting needs a change");
    onOutcome(error);
  }

  /** Whether every run fits now. Memory may have been freed since one did not. */
  async function allFit() {
    for (const [key, { fits }] of plans) if (!fits) plans.delete(key);
    planned = "";
    await load();
    return [...plans.values()].every(({ fits }) => fits);
  }

  /**
   * @param {typeof runs} checked None if the settings have errors.
   * @param {RunRequest} request
   */
  function update(checked, { nproc, replicas, grid = {} }) {
    [runs, processes] = [checked, { nproc, replicas }];
    const describe = (/** @type {Settings} */ settings) => Object.keys(grid).map((key) => `${key} ${settings[key]}`);
    fill(
      which,
      optionsOf(
        runs.map(({ settings }, i) => [String(i), describe(settings).join(", ")]),
        which.value,
      ),
    );
    which.hidden = runs.length < 2;
    load();
  }
  const cards = [card("Time", time), card(["Memory", verdict], which, body, notes.element)];
  return { cards, brief, update, allFit, retry: load, shown: () => shown };
}
