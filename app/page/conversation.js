// A conversation as plain data, which is what the browser stores, and the requests made from it.

const TITLE_LENGTH = 80;

// crypto.randomUUID does not exist over plain HTTP.
export const newId = () =>
  Array.from(crypto.getRandomValues(new Uint32Array(2)), (part) => part.toString(36)).join("");

/** `revision` counts the saves, so that a tab can tell when another has saved meanwhile. */
export const newConversation = () => ({ id: newId(), revision: 0, turns: [] });

/** A turn is a message and its reply. */
export const newTurn = (message, model, settings) => ({
  message,
  model,
  settings,
  reasoning: "",
  content: "",
  chunks: 0,
  usage: null,
  firstMs: 0, // From the request to its first token.
  lastMs: 0,
  // A turn that is saved while it runs keeps this ending if the tab closes. Otherwise it becomes
  // "stopped", "failed" or the server's finish reason.
  ending: "interrupted",
  error: null,
  advice: null,
});

export function addChunk(turn, { choices, usage }, elapsedMs) {
  const { delta, finish_reason: reason } = choices[0] ?? {};
  if (delta?.reasoning || delta?.content) {
    turn.reasoning += delta.reasoning ?? "";
    turn.content += delta.content ?? "";
    turn.chunks += 1;
    turn.firstMs ||= elapsedMs;
    turn.lastMs = elapsedMs;
  }
  turn.usage ??= usage;
  if (reason) turn.ending = reason;
}

/** Only an answered turn is sent with later messages. */
export const isAnswered = ({ ending, content }) =>
  ending !== "failed" && (content !== "" || !["stopped", "interrupted"].includes(ending));

export const isSameMessage = (a, b) =>
  a.text === b.text &&
  a.images.length === b.images.length &&
  a.images.every((image, index) => image.url === b.images[index].url);

/** What History lists of a conversation that is saved now. */
export function summaryOf({ id, turns: [{ message }] }) {
  const title = message.text.trim().slice(0, TITLE_LENGTH).replace(/\s+/g, " ");
  return { id, title: title || message.images[0].name, savedAt: Date.now() };
}

function userMessage({ text, images }) {
  if (!images.length) return { role: "user", content: text };
  const content = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  if (text) content.push({ type: "text", text });
  return { role: "user", content };
}

export function requestFor(turn, earlierTurns) {
  const { system, ...sampling } = turn.settings;
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const { message, content } of earlierTurns.filter(isAnswered)) {
    messages.push(userMessage(message), { role: "assistant", content });
  }
  messages.push(userMessage(turn.message));
  return {
    model: turn.model,
    messages,
    ...sampling,
    stream: true,
    stream_options: { include_usage: true },
  };
}
