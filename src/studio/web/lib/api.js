// Requests to the studio, as docs/studio-api.md describes them.
import { worded } from "./advice.js";
import { outage, signedOut } from "./connection.js";

/** @import { DataFile } from "./types.js" */

export class ApiError extends Error {
  /**
   * @param {number} status 0 if there was no answer.
   * @param {string} message
   * @param {string | null} param
   * @param {string | null} code
   */
  constructor(status, message, param = null, code = null) {
    super(message);
    this.status = status;
    this.param = param;
    this.code = code;
  }
}

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/** @param {unknown} error */
export const isAbort = (error) => error instanceof DOMException && error.name === "AbortError";

export function unreachable() {
  outage.raise();
  return new ApiError(0, "The studio cannot be reached. Try again when it is back.");
}

/**
 * @param {number} status
 * @param {string} body
 */
function failure(status, body) {
  if (status === 401) signedOut.raise();
  try {
    const { error } = JSON.parse(body);
    return new ApiError(status, worded(error), error.param, error.code);
  } catch {
    return new ApiError(status, `The studio answered with status ${status}.`);
  }
}

/**
 * Gives a successful response, unread.
 * @param {string} method
 * @param {string} path
 * @param {object} [body]
 * @param {AbortSignal} [signal]
 */
export async function respond(method, path, body, signal) {
  const json = body && { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  const response = await fetch(path, { method, signal, ...json }).catch((error) => {
    throw isAbort(error) ? error : unreachable();
  });
  if (!response.ok) throw failure(response.status, await response.text());
  return response;
}

/**
 * For a request that changes something. It is sent once.
 * @param {string} method
 * @param {string} path
 * @param {object} [body]
 * @param {AbortSignal} [signal]
 * @returns {Promise<any>}
 */
export async function send(method, path, body, signal) {
  const response = await respond(method, path, body, signal);
  const text = await response.text().catch((error) => {
    throw isAbort(error) ? error : unreachable();
  });
  return text ? JSON.parse(text) : null;
}

/**
 * For a request that changes nothing. It waits out an outage or a sign-in, and is then sent again.
 * @param {string} path
 * @param {object} [body] Makes it a POST.
 * @param {AbortSignal} [signal]
 * @returns {Promise<any>}
 */
export async function ask(path, body, signal) {
  for (;;) {
    for (const obstacle of [outage, signedOut]) if (obstacle.isPresent) await obstacle.raise();
    try {
      return await send(body ? "POST" : "GET", path, body, signal);
    } catch (error) {
      if (!(error instanceof ApiError && [0, 401].includes(error.status))) throw error;
    }
  }
}

/**
 * @param {string} path
 * @param {AbortSignal} [signal]
 */
export const get = (path, signal) => ask(path, undefined, signal);

/**
 * @param {string} id
 * @param {string} rest
 */
export const runUrl = (id, rest = "") => `/api/runs/${encodeURIComponent(id)}${rest}`;

/** @param {string} name */
export const fileUrl = (name) => `/api/files/${encodeURIComponent(name)}`;

/**
 * Uses XMLHttpRequest, since fetch does not tell how much it has sent.
 * @param {File} file
 * @param {(sent: number) => void} onProgress
 * @param {AbortSignal} signal
 * @returns {Promise<DataFile>}
 */
export function upload(file, onProgress, signal) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("PUT", fileUrl(file.name));
    request.setRequestHeader("Content-Type", "application/octet-stream");
    request.upload.onprogress = (event) => onProgress(event.loaded);
    request.onload = () => {
      if (request.status < 300) resolve(JSON.parse(request.responseText));
      else reject(failure(request.status, request.responseText));
    };
    request.onerror = () => reject(new ApiError(0, `The upload of ${file.name} broke off. Try again.`));
    request.onabort = () => reject(signal.reason);
    signal.addEventListener("abort", () => request.abort());
    request.send(file);
  });
}

/**
 * Those that say how to read `data.train`.
 * @param {import("./types.js").Settings} settings
 */
export function readingSettings(settings) {
  const isForReading = /^data\.(train|sheet|encoding|delimiter|subset|split)$/;
  return Object.fromEntries(Object.entries(settings).filter(([key, value]) => value && isForReading.test(key)));
}

/**
 * The first rows of `data.train`.
 * @param {import("./types.js").Settings} settings Only those that say how to read it are used.
 * @param {AbortSignal} [signal]
 * @returns {Promise<import("./types.js").Table>}
 */
export function readTable(settings, signal) {
  return ask("/api/data/columns", { settings: readingSettings(settings) }, signal);
}
