// What to offer in the fields for a model and for data.
import { get } from "../lib/api.js";
import { FIRST_SETTINGS } from "../lib/draft.js";
import { bytes } from "../lib/format.js";

/** @import { DataFile } from "../lib/types.js" */

/** @param {AbortSignal} signal */
export async function modelSuggestions(signal) {
  /** @type {{models: {name: string, source: string, downloaded: boolean}[]}} */
  const { models } = await get("/api/models", signal);
  const here = models
    .filter(({ downloaded }) => downloaded)
    .map(({ name, source }) => ({
      value: name,
      detail: source === "cache" ? "downloaded" : "in the workspace",
    }));
  const hasFirst = here.some(({ value }) => value === FIRST_SETTINGS.model);
  return hasFirst ? here : [...here, { value: FIRST_SETTINGS.model, detail: "small, on the Hub" }];
}

/** @param {AbortSignal} signal */
export async function fileSuggestions(signal) {
  /** @type {{files: DataFile[]}} */
  const { files } = await get("/api/files", signal);
  return files.map((file) => ({ value: file.path, detail: bytes(file.bytes) }));
}
