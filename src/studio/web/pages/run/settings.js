import { get, runUrl } from "../../lib/api.js";
import { fill, h, ifChanged } from "../../lib/dom.js";
import { card, codeBlock, table } from "../../ui/blocks.js";
import { button, checkbox, downloadLink } from "../../ui/controls.js";
import { copyRun } from "../../ui/run-actions.js";
import { settingName } from "../../ui/setting-name.js";

/** @import { Key, Settings } from "../../lib/types.js" */
/** @import { TabMaker } from "./page.js" */

/** @type {TabMaker} */
export function settingsTab({ id, signal, refresh }) {
  /** @type {Key[]} */
  let keys = [];
  const defaults = checkbox("Show the defaults too", { onchange: refresh });
  const recipe = downloadLink(runUrl(id, "/download/recipe.yaml"), "Recipe");
  const [rows, command] = [h("div", "run-settings"), h("div", "stack")];

  const showRows = ifChanged((/** @type {Settings} */ shown, /** @type {Settings} */ given) => {
    const cells = Object.entries(shown).map(([key, value]) => [
      settingName(key, keys),
      h(key in given ? "strong" : "span", "", value),
    ]);
    fill(rows, table("Settings of the run", ["Setting", "Value"], cells));
  });
  const showCommand = ifChanged((/** @type {string} */ text, /** @type {string} */ path) =>
    fill(command, codeBlock("the command", text), h("p", "help", "The run’s folder is ", h("code", "", path), ".")),
  );

  const copy = button("Copy to a new run", () => copyRun(id), "small");
  return {
    element: h("div", "halves", card(["Settings", defaults.element], rows), card("The same from a terminal", command)),
    tools: h("div", "row", copy, recipe),
    async update(run) {
      if (keys.length === 0) ({ keys } = await get("/api/schema", signal));
      defaults.element.hidden = !run.resolved;
      recipe.hidden = !run.resolved;
      showRows((defaults.input.checked && run.resolved) || run.settings, run.settings);
      showCommand(run.command, run.path);
    },
  };
}
