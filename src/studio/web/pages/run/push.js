// Pushing to the Hub. The token goes to the studio and never comes back.
import { get, send } from "../../lib/api.js";
import { h, set, setText, webAddress } from "../../lib/dom.js";
import { card } from "../../ui/blocks.js";
import { button, checkbox, enable, field, form, submitButton } from "../../ui/controls.js";
import { errorSlot, notice } from "../../ui/feedback.js";
import { exportState } from "./export-state.js";

/** @import { Export, Exports, Studio } from "../../lib/types.js" */

const TOKEN_STATES = {
  none: "A token that may write, from your settings on the Hub. It is never shown again.",
  environment: "The studio found a token on this machine. Fill this in only to use another.",
  studio: "The studio has your token. Fill this in only to replace it.",
};

/** @param {Export} state */
function publishedView({ url }) {
  const address = webAddress(url);
  return notice(
    "good",
    "Pushed to ",
    address ? h("a", { href: address, target: "_blank", rel: "noreferrer" }, url) : url,
  );
}

/**
 * @param {(body: object) => Promise<void>} start
 * @param {AbortSignal} signal
 */
export function pushCard(start, signal) {
  const repo = h("input", { placeholder: "you/my-model", required: true, autocapitalize: "off", spellcheck: "false" });
  const token = h("input", { type: "password", autocomplete: "off" });
  const tokenState = h("span");
  const isPublic = checkbox("Make it public");
  const existing = checkbox("Allow a repository that exists");
  const adapterOnly = checkbox("Send only the adapter");
  const submit = submitButton("Push");
  const state = exportState("Pushing", publishedView);
  const error = errorSlot();
  let tokenSource = "";

  /** @param {Studio} studio */
  function showToken({ hub_token }) {
    tokenSource = hub_token;
    setText(tokenState, TOKEN_STATES[hub_token]);
    set(token, { required: hub_token === "none", placeholder: hub_token === "none" ? "hf_…" : "Already set" });
    forget.hidden = hub_token !== "studio";
  }
  const setToken = async (/** @type {string} */ text) =>
    showToken(await send("PUT", "/api/hub-token", { token: text }));
  const forget = button("Forget the token", () => setToken("").then(() => token.focus()));

  async function push() {
    error.clear();
    if (token.value.trim()) await setToken(token.value.trim());
    token.value = "";
    await start({
      repo: repo.value.trim(),
      public: isPublic.input.checked,
      existing: existing.input.checked,
      adapter: adapterOnly.input.checked && !adapterOnly.element.hidden,
    });
  }

  const content = form(
    { class: "stack" },
    () => push().catch(error.show),
    h(
      "div",
      "fields",
      field(
        "Repository",
        repo,
        "Nothing goes to a public one unless you say so. One that exists stays as visible as it is. A whole model replaces its model and its README.",
      ),
      field("Hub token", token, tokenState),
    ),
    h(
      "div",
      "row spread",
      h("div", "row wide", isPublic.element, existing.element, adapterOnly.element),
      h("div", "row", forget, submit),
    ),
  );

  /** @param {Exports} exports */
  async function update(exports) {
    if (!tokenSource) showToken(await get("/api/studio", signal));
    state.update(exports.push);
    adapterOnly.element.hidden = exports.adapter.status !== "ready";
    enable(submit, !["working", "unavailable"].includes(exports.push.status));
  }
  return { element: card("Push to the Hugging Face Hub", content, error.element, state.element), update };
}
