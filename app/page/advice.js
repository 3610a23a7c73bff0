// What a user can do about a refusal.

import { chosenModel, imageReaders } from "./models.js";

export const FULL_CONTEXT =
  "The conversation fills the model's context. Start a new chat, or edit an earlier message to " +
  "go on from there. The server's --max-model-len sets the size of the context.";
const TOO_LONG =
  "The message does not fit the model's context. Shorten it, or the system prompt. " +
  "The server's --max-model-len sets the size of the context.";
const BY_STATUS = {
  401: "Enter a key at the top of the page, then retry.",
  413: "The conversation is too large to send. Remove some images, or start a new chat.",
  429: "Wait a moment, then retry.",
};

export function errorAdvice({ code, status }, isFirstMessage) {
  if (code === "context_length_exceeded") return isFirstMessage ? TOO_LONG : FULL_CONTEXT;
  return BY_STATUS[status];
}

/** Null if the chosen model reads images. `remedy` says how to go on without them. */
export function imageAdvice(remedy) {
  const [model, [reader]] = [chosenModel(), imageReaders()];
  if (!model || model.reads_images) return null;
  const choice = reader ? `, or choose ${reader.id}` : "";
  return `${model.id} does not read images. ${remedy}${choice}.`;
}
