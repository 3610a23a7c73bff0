// Fetches the reply of one turn.

import { FULL_CONTEXT, errorAdvice } from "./advice.js";
import { streamChat } from "./api.js";
import { addChunk, isAnswered, requestFor } from "./conversation.js";
import { chosenModel, expireModels } from "./models.js";

/** Fills the turn in, and calls `onChunk` after each chunk. A failure becomes part of the turn. */
export async function receiveReply(turn, earlierTurns, { signal, onChunk }) {
  const [sentAt, context] = [performance.now(), chosenModel()?.max_model_len];
  // Firefox breaks the connection before it reloads a page. That is no failure of the reply.
  let isLeaving = false;
  const noteLeaving = () => (isLeaving = true);
  addEventListener("beforeunload", noteLeaving);
  try {
    for await (const chunk of streamChat(requestFor(turn, earlierTurns), signal)) {
      addChunk(turn, chunk, performance.now() - sentAt);
      onChunk(chunk);
    }
    if (turn.ending === "length" && turn.usage?.total_tokens >= context) turn.advice = FULL_CONTEXT;
  } catch (error) {
    if (isLeaving) return;
    turn.ending = signal.aborted ? "stopped" : "failed";
    if (signal.aborted) return;
    turn.error = error.message;
    turn.advice = errorAdvice(error, !earlierTurns.some(isAnswered));
    expireModels(); // The model may be gone.
  } finally {
    removeEventListener("beforeunload", noteLeaving);
  }
}
