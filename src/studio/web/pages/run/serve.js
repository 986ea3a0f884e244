// How other programs get the model's answers.
import { get, runUrl } from "../../lib/api.js";
import { fill, h, ifChanged } from "../../lib/dom.js";
import { card, codeBlock } from "../../ui/blocks.js";
import { emptyState } from "../../ui/feedback.js";
import { manualLink } from "../../ui/manual-link.js";

/** @import { TabMaker } from "./page.js" */
/** @typedef {{model: string, needs_token: boolean, command: string}} Serving */

const TOKEN = "SHARDTUNE_STUDIO_TOKEN";

/** @param {string} word */
const shellQuoted = (word) => `'${word.replaceAll("'", "'\\''")}'`;

/**
 * @param {string} address
 * @param {Serving} serving
 */
function withCurl(address, { model, needs_token }) {
  const body = { model, messages: [{ role: "user", content: "Hello" }] };
  const parts = [
    `curl ${shellQuoted(`${address}/chat/completions`)}`,
    needs_token && `-H "Authorization: Bearer $${TOKEN}"`,
    "-H 'Content-Type: application/json'",
    `-d ${shellQuoted(JSON.stringify(body))}`,
  ];
  return parts.filter(Boolean).join(" \\\n  ");
}

/**
 * A string in JSON is one in Python too.
 * @param {string} address
 * @param {Serving} serving
 */
function withPython(address, { model, needs_token }) {
  return [
    ...(needs_token ? ["import os"] : []),
    "import openai",
    "",
    `client = openai.OpenAI(base_url=${JSON.stringify(address)}, api_key=${needs_token ? `os.environ["${TOKEN}"]` : '"none"'})`,
    "answer = client.chat.completions.create(",
    `    model=${JSON.stringify(model)},`,
    '    messages=[{"role": "user", "content": "Hello"}],',
    ")",
    "print(answer.choices[0].message.content)",
  ].join("\n");
}

/** @param {Serving} serving */
function servingCards(serving) {
  const address = `${location.origin}/v1`;
  const access = serving.needs_token
    ? ["The API key is the studio’s token. The examples read it from ", h("code", "", TOKEN), ", so set that first."]
    : "It answers only your own programs on this machine, and needs no API key.";
  const now = card(
    "While the studio runs",
    h("p", "muted", "The model is already served. Give this address to any program that speaks OpenAI’s API."),
    codeBlock("the address", address),
    h("p", "help", access),
    h("h3", "", "From a terminal"),
    codeBlock("the curl command", withCurl(address, serving)),
    h("h3", "", "From Python"),
    codeBlock("the Python example", withPython(address, serving)),
  );
  const alone = card(
    ["Without the studio", manualLink("serving", "", "About serving")],
    h("p", "muted", "This starts a server for the one model, which answers many requests at once."),
    codeBlock("the serve command", serving.command),
    h("p", "help", "Its address is then ", h("code", "", "http://127.0.0.1:8000/v1"), ". Press Ctrl-C to end it."),
  );
  return h("div", "halves", now, alone);
}

/** @type {TabMaker} */
export function serveTab({ id, signal }) {
  const element = h("div");
  const notYet = emptyState(
    "There is nothing to serve yet",
    "A run is served once it has saved a checkpoint: when it finishes, or when you stop it.",
  );
  const show = ifChanged((/** @type {Serving | null} */ serving) =>
    fill(element, serving ? servingCards(serving) : notYet),
  );
  return {
    element,
    update: async (run) => show(run.has_weights ? await get(runUrl(id, "/serving"), signal) : null),
  };
}
