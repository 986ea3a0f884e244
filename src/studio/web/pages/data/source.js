// Opens one source of rows: a file, a folder or a Hub data set. Its fields say which sheet, config or split to read.
import { ask, isAbort, messageOf } from "../../lib/api.js";
import { fill, h } from "../../lib/dom.js";
import { sentence } from "../../lib/format.js";
import { successiveSignals } from "../../lib/pacing.js";
import { button, field, optionsOf } from "../../ui/controls.js";
import { loading, notice } from "../../ui/feedback.js";
import { icon } from "../../ui/icon.js";
import { hubTokenButton } from "../new-run/hub-token.js";
import { findRows } from "./rows.js";

/** @import { FoundRows, Offer, Settings } from "../../lib/types.js" */

/**
 * @typedef {object} Source
 * @property {HTMLElement} fields
 * @property {() => Settings} settings An empty one stands for the default.
 * @property {() => string[]} otherSplits
 */

const SHEET = { key: "data.sheet", label: "Sheet", help: "If several have rows." };
const ENCODING = { key: "data.encoding", label: "Encoding", help: "If letters look wrong: windows-1250, say." };

/**
 * @param {string} path
 * @param {Settings} given
 * @param {object} listener
 * @param {(status: Node) => void} listener.onWait There are no rows now, for this reason.
 * @param {(contents: FoundRows, current: AbortSignal) => void} listener.onRead
 * @param {AbortSignal} signal
 * @returns {Source}
 */
export function openSource(path, given, { onWait, onRead }, signal) {
  const nextSignal = successiveSignals(signal);
  const own = /\.xls[xm]$/i.test(path) ? SHEET : ENCODING;
  /** @type {Settings} */
  const chosen = { [SHEET.key]: "", [ENCODING.key]: "" };
  for (const key of [own.key, "data.subset", "data.split"]) chosen[key] = given[key] ?? "";
  /** @type {Offer | null} */
  let offer = null;

  /**
   * @param {HTMLInputElement | HTMLSelectElement} control
   * @param {string} key
   */
  function setting(control, key) {
    control.name = key;
    control.addEventListener("change", () => {
      chosen[key] = control.value.trim();
      if (key === "data.subset") [offer, chosen["data.split"]] = [null, ""];
      attempt();
    });
    return control;
  }

  const input = h("input", { value: chosen[own.key], placeholder: "auto", spellcheck: "false" });
  const ownField = field(own.label, setting(input, own.key), own.help);
  const fields = h("div", "contents");
  const split = () => chosen["data.split"] || "train";

  /** @param {Offer} offered */
  function showChoices({ subsets, subset, splits }) {
    if (subsets.length > 1) chosen["data.subset"] = subset ?? "";
    if (!chosen["data.split"] && splits.length > 0 && !splits.includes("train")) {
      chosen["data.split"] = splits.find((name) => name.startsWith("train")) ?? splits[0];
    }
    /** @type {(key: string, names: string[], name: string) => HTMLElement} */
    const select = (key, names, name) => setting(h("select", "", optionsOf([...new Set([...names, name])], name)), key);
    const configs = select("data.subset", subsets, chosen["data.subset"]);
    fill(
      fields,
      subsets.length > 1 && field("Config", configs, "Which version of the data set."),
      splits.length > 0 && field("Split", select("data.split", splits, split()), "Which part to train on."),
      ownField,
    );
  }

  // A data set may be huge, so it is fetched only once someone has asked for that very part.
  const consent = () => `shardtune.download ${JSON.stringify([path, chosen["data.subset"], split()])}`;
  function downloadOffer() {
    const start = () => {
      sessionStorage.setItem(consent(), "true");
      attempt();
    };
    const text = "This data set is on the Hub. The part that you choose is downloaded whole, and kept for your runs.";
    return h(
      "div",
      "stack",
      notice("info", text),
      h("div", "row", button([icon("download"), "Download"], start, "primary")),
    );
  }

  /**
   * @param {AbortSignal} current
   * @returns {Promise<() => void>} Shows the outcome.
   */
  async function open(current) {
    if (!offer) {
      const asked = { "data.train": path, "data.subset": chosen["data.subset"] || null };
      offer = /** @type {Offer} */ (await ask("/api/data/splits", { settings: asked }, current));
      showChoices(offer);
    }
    ownField.hidden = offer.on_hub && !sessionStorage.getItem(consent());
    if (ownField.hidden) return () => onWait(downloadOffer());
    if (offer.on_hub) onWait(loading("Downloading. A large data set can take many minutes…"));
    const contents = await findRows({ ...given, ...chosen, "data.train": path }, {}, current);
    return () => onRead(contents, current);
  }

  /** @param {unknown} error */
  function failure(error) {
    const mayBeOnHub = offer ? offer.on_hub : !/\.\w{3,7}$/.test(path);
    const actions = mayBeOnHub && h("div", "row", button("Try again", attempt), hubTokenButton("Hub token", attempt));
    return h("div", "stack", notice("bad", sentence(messageOf(error))), actions);
  }

  async function attempt() {
    const focused = fields.contains(document.activeElement) && document.activeElement?.getAttribute("name");
    try {
      (await open(nextSignal()))();
    } catch (error) {
      if (isAbort(error)) return;
      onWait(failure(error));
    }
    if (focused) /** @type {HTMLElement | null} */ (fields.querySelector(`[name="${focused}"]`))?.focus();
  }

  attempt();
  const otherSplits = () => offer?.splits.filter((name) => name !== split().split("[")[0]) ?? [];
  return { fields, settings: () => chosen, otherSplits };
}
