// Reads a streamed answer of /v1/chat/completions.
import { ApiError, isAbort, respond, unreachable } from "./api.js";

/** @param {Response} response */
async function* eventsOf(response) {
  const reader = /** @type {ReadableStream} */ (response.body).pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch((error) => {
      throw isAbort(error) ? error : unreachable();
    });
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop() ?? "";
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
  }
}

/**
 * @param {object} request
 * @param {(text: string) => void} onText
 * @param {AbortSignal} signal
 * @returns {Promise<{reason: string | null, tokens: number | null}>} Why the answer ended, and its length.
 */
export async function complete(request, onText, signal) {
  const body = { ...request, stream: true, stream_options: { include_usage: true } };
  const end = { reason: null, tokens: null };
  for await (const event of eventsOf(await respond("POST", "/v1/chat/completions", body, signal))) {
    if (event.error) throw new ApiError(500, event.error.message);
    const [choice] = event.choices;
    if (choice?.delta?.content) onText(choice.delta.content);
    end.reason = choice?.finish_reason ?? end.reason;
    end.tokens = event.usage?.completion_tokens ?? end.tokens;
  }
  return end;
}
