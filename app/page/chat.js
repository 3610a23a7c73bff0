// The conversation: sending, stopping and starting anew.

import { streamChat } from "./api.js";
import { byId } from "./dom.js";
import { followEnd } from "./scroll.js";
import { readSettings } from "./settings.js";
import { Turn } from "./turn.js";

const [field, button, turns] = [byId("message"), byId("send"), byId("turns")];
const scrollToEnd = followEnd(byId("log"), turns);

let conversation = [];
let running = null;
let unanswered = null;

function requestFor(message, { system, ...sampling }) {
  const opening = system ? [{ role: "system", content: system }] : [];
  return {
    model: byId("model").value || undefined,
    messages: [...opening, ...conversation, { role: "user", content: message }],
    ...sampling,
    stream: true,
    stream_options: { include_usage: true },
  };
}

function setRunning(controller) {
  running = controller;
  button.textContent = running ? "Stop" : "Send";
}

function setMessage(text) {
  field.value = text;
  fitField();
}

function fitField() {
  field.style.height = "auto";
  if (field.value) field.style.height = `${field.scrollHeight}px`;
}

async function send() {
  const message = field.value;
  const settings = !running && message.trim() && readSettings();
  if (!settings) return;
  const request = requestFor(message, settings);
  const turn = new Turn(message, request);
  if (unanswered?.message === message) unanswered.node.remove();
  turns.append(turn.node);
  setMessage("");
  scrollToEnd();

  setRunning(new AbortController());
  const outcome = await receive(turn, request, running.signal);
  setRunning(null);
  turn.end(outcome);
  if (!turn.node.isConnected) return; // A new chat has begun.
  unanswered = outcome.error || (outcome.isStopped && !turn.content) ? turn : null;
  const reply = { role: "assistant", content: turn.content };
  if (!unanswered) conversation.push(request.messages.at(-1), reply);
  else if (!field.value) setMessage(message);
}

async function receive(turn, request, signal) {
  try {
    for await (const chunk of streamChat(request, signal)) turn.add(chunk);
    return {};
  } catch (error) {
    return signal.aborted ? { isStopped: true } : { error };
  }
}

// Safari ends a composition before its last keydown, and leaves only the key code to tell by.
const isComposing = (event) => event.isComposing || event.keyCode === 229;

export function startChat() {
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    if (running) running.abort();
    else send();
  });
  field.addEventListener("input", fitField);
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
    // A phone has no Shift+Enter, so there Enter breaks the line.
    if (matchMedia("(pointer: coarse)").matches && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    send();
  });
  addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !isComposing(event)) running?.abort();
  });
  byId("new-chat").addEventListener("click", () => {
    running?.abort();
    conversation = [];
    turns.replaceChildren();
    field.focus();
  });
}
