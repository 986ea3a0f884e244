import { outage, tryToReconnect } from "../lib/connection.js";
import { fill, h } from "../lib/dom.js";
import { button } from "./controls.js";
import { notice } from "./feedback.js";

/** @param {HTMLElement} place */
export function showConnection(place) {
  const banner = notice(
    "warning",
    h("p", "", h("strong", "", "The studio cannot be reached. "), "Runs go on without it, and this page keeps trying."),
    button("Try now", tryToReconnect, "small"),
  );
  outage.addEventListener("change", () => fill(place, outage.isPresent && banner));
}
