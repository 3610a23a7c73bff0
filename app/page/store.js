// Keeps conversations in the browser's IndexedDB, which all tabs of one server share.

import { newId, summaryOf } from "./conversation.js";

// Summaries are stored apart, so that listing them reads no images.
const STORES = ["summaries", "conversations"];

let database = null;
let queue = Promise.resolve();

const resultOf = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function open() {
  const request = indexedDB.open("hotslot", 1);
  request.onupgradeneeded = () => {
    for (const name of STORES) request.result.createObjectStore(name, { keyPath: "id" });
  };
  const opened = await resultOf(request);
  // Clearing the site's data closes the database under an open page.
  opened.onclose = () => (database = null);
  return opened;
}

/** Runs `work` on both stores, and returns its result once that is committed. */
async function transact(mode, work) {
  database ??= await open();
  const transaction = database.transaction(STORES, mode);
  const committed = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const working = work(...STORES.map((name) => transaction.objectStore(name)));
  return (await Promise.all([working, committed]))[0];
}

/** Runs this tab's calls one at a time, so that each save knows the revision of the last. */
function inOrder(call) {
  const result = queue.then(call);
  queue = result.catch(() => {});
  return result;
}

export const listSummaries = () =>
  inOrder(() => transact("readonly", (summaries) => resultOf(summaries.getAll())));

export const load = (id) =>
  inOrder(() => transact("readonly", (_, conversations) => resultOf(conversations.get(id))));

/**
 * If another tab has saved the conversation since this one read it, both versions are kept, and
 * this one gets a new id. Returns whether that happened.
 */
export const save = (conversation) =>
  inOrder(async () => {
    const saved = await transact("readwrite", async (summaries, conversations) => {
      const stored = await resultOf(summaries.get(conversation.id));
      const isCopy = Boolean(stored) && stored.revision !== conversation.revision;
      const [id, revision] = [isCopy ? newId() : conversation.id, conversation.revision + 1];
      conversations.put({ id, revision, turns: conversation.turns });
      summaries.put({ ...summaryOf(conversation), id, revision });
      return { id, revision, isCopy };
    });
    Object.assign(conversation, { id: saved.id, revision: saved.revision });
    return saved.isCopy;
  });

/** Returns what it removed. */
export const remove = (id) =>
  inOrder(() =>
    transact("readwrite", async (summaries, conversations) => {
      const removed = await resultOf(conversations.get(id));
      summaries.delete(id);
      conversations.delete(id);
      return removed;
    }),
  );
