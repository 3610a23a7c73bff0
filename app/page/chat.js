// The open conversation: sending, stopping, editing, and changing to another one.

import { imageAdvice } from "./advice.js";
import { showRunning, startComposer } from "./composer.js";
import { isAnswered, isSameMessage, newConversation, newTurn, requestFor } from "./conversation.js";
import { byId, fill, isTouchScreen } from "./dom.js";
import { loadConversation, markOpen, saveConversation, startHistory } from "./history.js";
import { chooseModel, chosenModel } from "./models.js";
import { clearNotices, showNotice } from "./notices.js";
import { receiveReply } from "./reply.js";
import { followEnd } from "./scroll.js";
import { readSettings, writeSettings } from "./settings.js";
import { TurnView } from "./turn.js";
import { showView } from "./views.js";

const SAVE_INTERVAL_MS = 3000;
const NOTICES_OF_A_MESSAGE = ["model", "images", "history"];

const turnList = byId("turns");
const scrollToEnd = followEnd(byId("log"), turnList);

let conversation = null;
let draft = null;
let running = null; // The controller of the reply that is coming, and the promise of its end.

// On a touch screen, focusing the box would cover the reply with the keyboard.
const focusChat = () => byId(isTouchScreen() ? "log" : "message").focus();

function viewOf(turn, earlierTurns) {
  const getRequest = () => requestFor(turn, earlierTurns);
  return new TurnView(turn, { getRequest, onResend: (message) => resend(turn, message) });
}

function nodeOfEnded(turn, earlierTurns) {
  const view = viewOf(turn, earlierTurns);
  view.end({ isNew: false });
  return view.node;
}

function stop() {
  running?.controller.abort();
  return running?.ended;
}

/** The settings for this message; or null, after saying why it cannot be sent. */
function settingsFor(message, earlierTurns) {
  const hadImages = earlierTurns.some((turn) => isAnswered(turn) && turn.message.images.length);
  const remedy = hadImages
    ? "This conversation has some, so start a new chat"
    : "Remove the images";
  const advice = hadImages || message.images.length ? imageAdvice(remedy) : null;
  if (!advice) return readSettings();
  showNotice("images", advice);
  return null;
}

async function send() {
  await draft.ready;
  if (running || draft.isEmpty) return;
  const { message } = draft;
  const last = conversation.turns.at(-1);
  const replacesLast = last && !isAnswered(last) && isSameMessage(last.message, message);
  const earlierTurns = conversation.turns.slice(0, replacesLast ? -1 : undefined);
  const settings = settingsFor(message, earlierTurns);
  if (!settings) return;
  draft.clear();
  ask(message, settings, earlierTurns);
}

/** Sends a message in an earlier turn's place. Turns after that one stay in a copy. */
async function resend(turn, message) {
  const index = conversation.turns.indexOf(turn);
  const earlierTurns = conversation.turns.slice(0, index);
  const settings = settingsFor(message, earlierTurns);
  if (!settings) return;
  await stop();
  if (running || conversation.turns[index] !== turn) return; // The user has moved on.
  // A failure has put the message back in the box.
  if (!isAnswered(turn) && isSameMessage(draft.message, turn.message)) draft.clear();
  const hasLaterTurns = turn !== conversation.turns.at(-1);
  if (hasLaterTurns) {
    conversation = newConversation();
    markOpen(conversation.id);
  }
  ask(message, settings, earlierTurns, !hasLaterTurns && isAnswered(turn) ? turn : null);
  if (hasLaterTurns) showNotice("history", "The conversation as it was before is kept in History.");
  focusChat();
}

/** `replaced` is an answered turn, which comes back if the new one gets no reply. */
function ask(message, settings, earlierTurns, replaced = null) {
  const turn = newTurn(message, chosenModel()?.id, settings);
  const view = viewOf(turn, earlierTurns);
  conversation.turns = [...earlierTurns, turn];
  while (turnList.children.length > earlierTurns.length) turnList.lastChild.remove();
  turnList.append(view.node);
  clearNotices(...NOTICES_OF_A_MESSAGE);
  view.showWaiting();
  scrollToEnd();
  const controller = new AbortController();
  running = { controller, ended: answer(conversation, view, controller.signal, replaced) };
}

/** Gets the reply to the last turn of `asked`, which the user may leave meanwhile. */
async function answer(asked, view, signal, replaced) {
  const [earlierTurns, turn] = [asked.turns.slice(0, -1), asked.turns.at(-1)];
  const keepsReplaced = () => replaced && !isAnswered(turn);
  const saveProgress = () => keepsReplaced() || save(asked);
  showRunning(true);
  saveProgress();
  const saving = setInterval(saveProgress, SAVE_INTERVAL_MS);
  await receiveReply(turn, earlierTurns, { signal, onChunk: (chunk) => view.add(chunk) });
  clearInterval(saving);
  view.end({ isNew: true });
  if (keepsReplaced()) {
    asked.turns = [...earlierTurns, replaced];
    view.node.replaceWith(nodeOfEnded(replaced, earlierTurns));
  }
  save(asked);
  running = null;
  showRunning(false);
  if (asked === conversation && !isAnswered(turn)) offerAgain(turn, replaced);
}

/** Puts an unanswered message back in the box, unless the turn that it replaced still shows it. */
function offerAgain({ message, error, advice }, replaced) {
  const isShown = replaced && isSameMessage(replaced.message, message);
  if (draft.isEmpty && !isShown) draft.message = message;
  if (!replaced || !error) return;
  showNotice("history", ["The earlier reply is kept.", error, advice].filter(Boolean).join(" "));
}

async function save(saved) {
  const { hash } = location;
  await saveConversation(saved);
  if (hash !== location.hash) return; // Another conversation is being opened.
  // The address names the open conversation, so that a reload shows it again.
  if (saved === conversation) history.replaceState(null, "", `#${saved.id}`);
}

function show(next) {
  stop();
  conversation = next;
  const nodes = next.turns.map((turn, index) => nodeOfEnded(turn, next.turns.slice(0, index)));
  turnList.replaceChildren(fill(new DocumentFragment(), nodes));
  clearNotices(...NOTICES_OF_A_MESSAGE, "storage");
  markOpen(next.id);
  const last = next.turns.at(-1);
  if (last) {
    writeSettings(last.settings);
    chooseModel(last.model ?? chosenModel()?.id);
  }
  scrollToEnd();
}

/** Shows the conversation that the address names, or else an empty one. */
async function followAddress() {
  const id = location.hash.slice(1);
  if (id === conversation.id) return;
  if (!id) return show(newConversation());
  const saved = await loadConversation(id).catch(() => null);
  if (id !== location.hash.slice(1)) return; // The user has moved on.
  if (!saved) return showInstead("That conversation is not saved in this browser.");
  try {
    show(saved);
  } catch {
    showInstead("That conversation is damaged, and cannot be shown.");
  }
}

function showInstead(notice) {
  show(newConversation());
  showNotice("history", notice);
}

function goTo(id) {
  const hash = id ? `#${id}` : "";
  const address = location.pathname + location.search + hash;
  if (hash !== location.hash) history.pushState(null, "", address);
  return followAddress();
}

export function startChat() {
  draft = startComposer({ onSend: send, onStop: stop });
  startHistory({
    onOpen: async (id) => {
      await goTo(id);
      showView("chat");
      focusChat();
    },
    // The reply's last save must come before the deletion, or it would undo it.
    beforeDelete: (id) => id === conversation.id && Promise.all([goTo(null), stop()]),
  });
  byId("new-chat").addEventListener("click", () => {
    goTo(null);
    byId("message").focus();
  });
  addEventListener("popstate", followAddress);
  show(newConversation());
  if (location.hash) followAddress();
}
