import { send } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { button, field } from "../../ui/controls.js";
import { confirmAction } from "../../ui/dialog.js";

/**
 * Private and gated models cannot even be planned for without a token.
 * @param {string} label
 * @param {() => unknown} onChange
 */
export function hubTokenButton(label, onChange) {
  return button(label, async () => {
    const token = h("input", { type: "password", autocomplete: "off", required: true, placeholder: "hf_…" });
    const help = "From your settings on the Hugging Face Hub. The studio keeps it until it ends, and never shows it.";
    const isSet = await confirmAction({
      title: "Use private or gated models and data",
      body: [field("Token", token, help)],
      verb: "Use this token",
      action: () => send("PUT", "/api/hub-token", { token: token.value.trim() }),
    });
    if (isSet) onChange();
  });
}
