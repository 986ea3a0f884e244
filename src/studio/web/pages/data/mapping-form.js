import { fill, h } from "../../lib/dom.js";
import { guessColumns, KINDS_BY_LABEL, kindOf } from "../../lib/mapping.js";
import { field, optionsOf } from "../../ui/controls.js";

/** @import { Mapping, Role } from "../../lib/mapping.js" */

/**
 * Asks what a row holds, and which column has each part. It changes `mapping`.
 * @param {string[]} columns
 * @param {Mapping} mapping
 * @param {() => void} onChange
 * @param {Node} last Ends the form.
 */
export function mappingForm(columns, mapping, onChange, last) {
  /** @param {Role} role */
  function roleField({ id, label, optional }) {
    const options = optionsOf([["", optional ? "None" : "Choose a column"], ...columns], mapping.columns[id]);
    const select = h("select", "", options);
    select.addEventListener("change", () => {
      mapping.columns[id] = select.value;
      onChange();
    });
    return field(optional ? `${label} (optional)` : label, select);
  }

  const roles = h("div", "contents");
  function showRoles() {
    const requiredFirst = kindOf(mapping).roles.toSorted((a, b) => Number(!!a.optional) - Number(!!b.optional));
    fill(roles, requiredFirst.map(roleField));
  }

  const kinds = KINDS_BY_LABEL.map(({ id, label }) => /** @type {[string, string]} */ ([id, label]));
  const kind = h("select", "", optionsOf(kinds, mapping.kind));
  kind.addEventListener("change", () => {
    Object.assign(mapping, guessColumns(kind.value, columns));
    showRoles();
    onChange();
  });
  showRoles();
  return h("div", "fields narrow", field("Each row holds", kind), roles, last);
}
