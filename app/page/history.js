// The list of saved conversations: saving one, deleting one, and saying when the browser cannot.

import { summaryOf } from "./conversation.js";
import { byId, element, quietButton, setText } from "./dom.js";
import { clearNotices, showNotice } from "./notices.js";
import * as store from "./store.js";

const FULL =
  "The browser's storage is full, so this conversation is not saved. Delete some in History.";
const BLOCKED =
  "The browser does not let this page store anything, so conversations are not saved.";
const COPIED = "Another tab has changed this conversation too. History now has both versions.";

const list = byId("conversations");
const otherTabs = new BroadcastChannel("hotslot-history");
// By id, the conversations that the browser refused to store. They last until a reload.
const unsaved = new Map();

let actions = null;
let summaries = [];
let openId = null;
let deleted = null; // The last deletion, which can be undone: its summary and its conversation.
let lastProblem = null;

const latestFirst = (a, b) => b.savedAt - a.savedAt;

export function startHistory({ onOpen, beforeDelete }) {
  actions = { onOpen, beforeDelete };
  otherTabs.onmessage = refresh;
  linkTo(byId("continue"), () => summaries[0].id);
  refresh();
}

export function markOpen(id) {
  [openId, lastProblem] = [id, null];
  draw();
}

export const loadConversation = async (id) => unsaved.get(id)?.conversation ?? store.load(id);

export async function saveConversation(conversation) {
  const { id } = conversation;
  try {
    const isCopy = await store.save(conversation);
    if (isCopy) showNotice("history", COPIED);
    if (id === openId) openId = conversation.id;
    unsaved.delete(id);
    if (!unsaved.has(openId)) clearNotices("storage");
    lastProblem = null;
  } catch (error) {
    const problem = error?.name === "QuotaExceededError" ? FULL : BLOCKED;
    if (id === openId && problem !== lastProblem) {
      showNotice("storage", problem);
      lastProblem = problem;
    }
    unsaved.set(id, { conversation, summary: { ...summaryOf(conversation), isUnsaved: true } });
  }
  await announceChange();
}

function announceChange() {
  otherTabs.postMessage(null);
  return refresh();
}

async function refresh() {
  const stored = await store.listSummaries().catch(() => null);
  summaries = (stored ?? []).filter(({ id }) => !unsaved.has(id));
  for (const { summary } of unsaved.values()) summaries.push(summary);
  summaries.sort(latestFirst);
  const note = summaries.length ? "" : "Your conversations will be listed here.";
  setText(byId("history-note"), stored ? note : BLOCKED);
  draw();
}

async function remove(summary) {
  const { id } = summary;
  await actions.beforeDelete(id);
  let stored = null;
  try {
    stored = await store.remove(id);
  } catch (error) {
    const problem = `The browser could not delete it: ${error?.message}`;
    if (!unsaved.has(id)) return setText(byId("history-note"), problem);
  }
  const conversation = unsaved.get(id)?.conversation ?? stored;
  if (conversation) deleted = { summary, conversation };
  unsaved.delete(id);
  await announceChange();
  // There may be room for these now.
  for (const each of unsaved.values()) await saveConversation(each.conversation);
}

async function undo() {
  await saveConversation(deleted.conversation);
  deleted = null;
  draw();
}

/** With a modifier key the browser follows the link itself, into a new tab. */
function linkTo(link, getId) {
  link.addEventListener("click", (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    actions.onOpen(getId());
  });
  return link;
}

function rowOf(summary) {
  const { id, title, savedAt, isUnsaved } = summary;
  const when = isUnsaved
    ? "Not saved"
    : new Date(savedAt).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
  const properties = { href: `#${id}`, title, ariaCurrent: String(id === openId) };
  const link = element("a", properties, element("span", {}, title), element("time", {}, when));
  const button = quietButton("✕", () => remove(summary), {
    ariaLabel: `Delete ${title}`,
    title: "Delete",
  });
  return [linkTo(link, () => id), button];
}

const undoRowOf = ({ title }) => [
  element("span", {}, `Deleted: ${title}`),
  quietButton("Undo", undo),
];

/** Keeps a row that has not changed, so that a save does not disturb a click on it. */
function itemFor(summary, oldItem) {
  const { id, title, savedAt, isUnsaved } = summary;
  const isDeleted = summary === deleted?.summary;
  const minute = Math.floor(savedAt / 60_000);
  const look = JSON.stringify([id, title, minute, id === openId, isDeleted, isUnsaved]);
  if (oldItem?.dataset.look === look) return oldItem;
  const item = element("li", {}, ...(isDeleted ? undoRowOf(summary) : rowOf(summary)));
  Object.assign(item.dataset, { id, look });
  return item;
}

function draw() {
  const isUndoable = deleted && !summaries.some(({ id }) => id === deleted.summary.id);
  const shown = isUndoable ? [...summaries, deleted.summary] : [...summaries];
  const oldItems = new Map([...list.children].map((item) => [item.dataset.id, item]));
  shown.sort(latestFirst);
  replaceItems(shown.map((summary) => itemFor(summary, oldItems.get(summary.id))));
  const [latest] = summaries;
  Object.assign(byId("continue"), { hidden: !latest, href: `#${latest?.id}` });
  setText(byId("continue").lastElementChild, latest?.title ?? "");
}

/** The focus stays with its conversation. */
function replaceItems(items) {
  const old = [...list.children];
  if (items.length === old.length && items.every((item, index) => item === old[index])) return;
  const focusedId = old.find((item) => item.contains(document.activeElement))?.dataset.id;
  list.replaceChildren(...items);
  const focused = items.find((item) => item.dataset.id === focusedId);
  focused?.querySelector("a, button").focus();
}
