// An error with a code has its remedy in the page's own terms. Its message names a terminal's flags and variables.
import { sentence } from "./format.js";

const REMEDIES = new Map([
  ["hub_token_missing", "To open it, give a Hub token that may read it."],
  ["hub_token_refused", "Check that the Hub token is valid and may read it."],
  ["hub_token_cannot_write", "Check that the Hub token is valid and may write there."],
  ["repository_public", "Tick “Make it public” to publish there, or choose another name."],
  ["repository_exists", "Choose another name, or tick “Allow a repository that exists”."],
]);

/** @param {{message: string | null, code?: string | null, cause?: string | null}} error */
export function worded({ message, code, cause }) {
  const remedy = REMEDIES.get(code ?? "");
  return remedy && cause ? `${sentence(cause)} ${remedy}` : (message ?? "");
}
