// Numbers and times in words.

/** @typedef {number | null | undefined} Figure */

const UNKNOWN = "–";
const wholeNumbers = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const compactNumbers = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const days = new Intl.DateTimeFormat("en", { month: "short", day: "numeric", year: "numeric" });

/**
 * @param {(value: number) => string} write
 * @returns {(value: Figure) => string}
 */
const ifKnown = (write) => (value) => (typeof value === "number" ? write(value) : UNKNOWN);

export const whole = ifKnown(wholeNumbers.format);
export const compact = ifKnown(compactNumbers.format);
export const percent = ifKnown((share) => `${(100 * share).toFixed(1)}%`);

/** Four significant digits. */
export const figure = ifKnown((value) => {
  if (value === 0 || Math.abs(value) >= 1000) return Math.abs(value) < 1e9 ? whole(value) : value.toExponential(2);
  return Math.abs(value) < 0.001 ? value.toExponential(2) : value.toPrecision(4);
});

export const bytes = ifKnown((value) => {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  const power = Math.min(units.length - 1, Math.floor(Math.log2(Math.max(1, value)) / 10));
  const scaled = value / 1024 ** power;
  return `${Number(scaled.toFixed(scaled < 10 ? 2 : scaled < 100 ? 1 : 0))} ${units[power]}`;
});

export const duration = ifKnown((value) => {
  const seconds = Math.round(value);
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (value > 0 && seconds === 0) return `${Math.max(0.1, value).toFixed(1)} s`;
  if (seconds < 60) return `${seconds} s`;
  if (minutes < 10) return `${minutes} min ${seconds % 60} s`;
  if (minutes < 60) return `${minutes} min`;
  return hours < 48 ? `${hours} h ${minutes % 60} min` : `${Math.floor(hours / 24)} d ${hours % 24} h`;
});

export const ago = ifKnown((time) => {
  const minutes = Math.floor((Date.now() / 1000 - time) / 60);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return minutes < 24 * 60 ? `${Math.floor(minutes / 60)} h ago` : days.format(time * 1000);
});

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/**
 * "reward_margin" becomes "Reward margin".
 * @param {string} name
 */
export function heading(name) {
  const words = name
    .replaceAll("_", " ")
    .replace("bleu", "BLEU")
    .replace(/^rewards\//, "reward: ");
  return words.charAt(0).toUpperCase() + words.slice(1);
}

/**
 * Starts a message of the engine with a capital, unless it starts with a key or a path.
 * @param {string} message
 */
export function sentence(message) {
  const text = /^[a-z]+[ ,]/.test(message) ? message.charAt(0).toUpperCase() + message.slice(1) : message;
  return /[.!?]$/.test(text) ? text : `${text}.`;
}

/** @param {string | null} path */
export function lastPart(path) {
  return path?.split("/").findLast(Boolean) ?? "";
}
