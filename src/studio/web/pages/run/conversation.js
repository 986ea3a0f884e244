// One conversation, held with two models at once. Each sees only its own answers.
import { ApiError, isAbort, messageOf } from "../../lib/api.js";
import { complete } from "../../lib/completion.js";
import { fill, h, set, setText } from "../../lib/dom.js";
import { counted, sentence } from "../../lib/format.js";
import { oncePerFrame } from "../../lib/pacing.js";
import { copyButton } from "../../ui/controls.js";
import { notice } from "../../ui/feedback.js";

/** @typedef {{model: string, label: string}} Speaker */
/** @typedef {{text: string, ending: string, error: string}} Answer */
/** @typedef {{prompt: string, answers: Answer[]}} Turn An answer for each speaker. */

/**
 * @param {Speaker} speaker
 * @param {Answer} answer
 */
function answerView({ label }, answer) {
  const text = new Text(answer.text);
  const [ending, trouble] = [h("span", "help"), h("div", "contents")];
  const copy = copyButton(`the answer of “${label}”`, () => text.data);
  const header = h("header", "", h("h3", "", label), ending, copy);
  const element = h("article", { class: "answer", "aria-label": label }, header, h("div", "text", text), trouble);
  function showEnd() {
    setText(ending, answer.ending);
    fill(trouble, answer.error && notice("bad", sentence(answer.error)));
    set(element, { "aria-busy": null });
  }
  return { element, text, showEnd };
}

/**
 * Fills in `answer` and its view as the model writes.
 * @param {object} request
 * @param {Answer} answer
 * @param {ReturnType<typeof answerView>} view
 * @param {{signal: AbortSignal, grow: (change: () => void) => void}} options
 */
async function write(request, answer, view, { signal, grow }) {
  // Growing lays out the whole answer, which can take longer than the model needs for a token.
  const show = () => grow(() => view.text.appendData(answer.text.slice(view.text.length)));
  const showSoon = oncePerFrame(show);
  /** @param {string} piece */
  function append(piece) {
    answer.text += piece;
    showSoon();
  }
  set(view.element, { "aria-busy": "true" });
  try {
    const { reason, tokens } = await complete(request, append, signal);
    const facts = [tokens !== null && counted(tokens, "token"), reason === "length" && "cut off"];
    answer.ending = facts.filter(Boolean).join(", ");
  } catch (error) {
    if (!isAbort(error)) answer.error = messageOf(error);
    if (error instanceof ApiError && error.status !== 0) answer.ending = "";
  }
  show();
  grow(view.showEnd);
}

export function conversation() {
  /** @type {Speaker[]} */
  let speakers = [];
  /** @type {Turn[]} */
  let turns = [];
  const element = h("div", { class: "turns", role: "log", "aria-label": "Conversation", tabindex: 0 });

  /** Goes no further than the newest prompt, or a long answer would push the other one out of sight. */
  function followingTop() {
    const turn = /** @type {HTMLElement | null} */ (element.lastElementChild);
    return Math.min(turn?.offsetTop ?? 0, element.scrollHeight - element.clientHeight);
  }

  function follow() {
    element.scrollTop = followingTop();
  }

  /**
   * Follows the text as it grows, unless the reader has scrolled elsewhere.
   * @param {() => void} change
   */
  function grow(change) {
    const isFollowing = Math.abs(element.scrollTop - followingTop()) < 24;
    change();
    if (isFollowing) follow();
  }

  /** @param {Turn} turn */
  function addView({ prompt, answers }) {
    const views = speakers.map((speaker, i) => answerView(speaker, answers[i]));
    element.append(h("div", "turn", h("p", "prompt", prompt), ...views.map((view) => view.element)));
    return views;
  }

  /**
   * @param {Speaker[]} who
   * @param {Turn[]} said Is added to from now on.
   */
  function open(who, said) {
    [speakers, turns] = [who, said];
    fill(element);
    for (const view of turns.flatMap(addView)) view.showEnd();
    follow();
  }

  /** @param {number} speaker */
  const historyOf = (speaker) =>
    turns
      .filter(({ answers }) => answers[speaker].text)
      .flatMap(({ prompt, answers }) => [
        { role: "user", content: prompt },
        { role: "assistant", content: answers[speaker].text },
      ]);

  /**
   * @param {string} prompt
   * @param {{systems: string[], sampling: object, signal: AbortSignal}} options A system text for each speaker.
   */
  async function say(prompt, { systems, sampling, signal }) {
    const requests = speakers.map(({ model }, i) => {
      const opening = systems[i] ? [{ role: "system", content: systems[i] }] : [];
      return { model, messages: [...opening, ...historyOf(i), { role: "user", content: prompt }], ...sampling };
    });
    // So it reads if the page is left before its end.
    const turn = { prompt, answers: speakers.map(() => ({ text: "", ending: "stopped", error: "" })) };
    turns.push(turn);
    const views = addView(turn);
    follow();
    await Promise.all(requests.map((request, i) => write(request, turn.answers[i], views[i], { signal, grow })));
  }
  return { element, open, say, follow };
}
