import { svg } from "../lib/dom.js";

/** Strokes on a grid of 20 by 20. */
const PATHS = {
  alert: "M10 3l8 14H2zM10 8.5v3.5M10 14.4v.1",
  check: "M4.5 10.5l3.5 3.5 7.5-8",
  close: "M5.5 5.5l9 9M14.5 5.5l-9 9",
  copy: "M7.5 7.5h9v9h-9zM12.5 4.5v-1h-9v9h1",
  down: "M5.5 8l4.5 4.5L14.5 8",
  download: "M10 3v9.5M6 9l4 4 4-4M3.5 16.5h13",
  info: "M10 2.5a7.5 7.5 0 100 15 7.5 7.5 0 000-15zM10 9.5v4M10 6.6v.1",
  left: "M12 5l-5 5 5 5",
  moon: "M16.5 11.8A7 7 0 018.2 3.5a7 7 0 108.3 8.3z",
  more: "M4 9.4a.6.6 0 100 1.2.6.6 0 000-1.2zM10 9.4a.6.6 0 100 1.2.6.6 0 000-1.2zM16 9.4a.6.6 0 100 1.2.6.6 0 000-1.2z",
  plus: "M10 4.5v11M4.5 10h11",
  right: "M8 5l5 5-5 5",
  sun: "M10 7a3 3 0 100 6 3 3 0 000-6zM10 2v2M10 16v2M2 10h2M16 10h2M4.3 4.3l1.4 1.4M14.3 14.3l1.4 1.4M4.3 15.7l1.4-1.4M14.3 5.7l1.4-1.4",
  trash: "M3.5 5.5h13M8 5.5V3h4v2.5M5 5.5l.8 11h8.4l.8-11",
  upload: "M10 13V3.5M6 7l4-4 4 4M3.5 16.5h13",
};

/** @typedef {keyof typeof PATHS} IconName */

/** @param {IconName} name */
export function icon(name) {
  return svg("svg", { class: "icon", viewBox: "0 0 20 20", "aria-hidden": "true" }, svg("path", { d: PATHS[name] }));
}
