// The chats that this browser keeps, in IndexedDB.
// A chat is a summary, {id, title, updated, revision}, and its exchanges, so that the list loads no images.

const VERSION = 1; // a page never opens a store that a newer one has written
const STORES = ["summaries", "exchanges"];
const channel = new BroadcastChannel("outrider-chats");
let opening = null;

export class Conflict extends Error {}

function open() {
  opening ??= new Promise((resolve, reject) => {
    const request = indexedDB.open("outrider", VERSION);
    request.onupgradeneeded = () => STORES.forEach((name) => request.result.createObjectStore(name));
    request.onerror = () => reject(request.error);
    request.onsuccess = () => {
      const database = request.result;
      database.onversionchange = database.onclose = () => {
        database.close();
        opening = null;
      };
      resolve(database);
    };
  });
  return opening;
}

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

// All of `work` happens, or none. It waits for the commit, as only that finds the disk full.
async function transact(mode, work) {
  const transaction = (await open()).transaction(STORES, mode);
  const committed = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const [value] = await Promise.all([work(...STORES.map((name) => transaction.objectStore(name))), committed]);
  return value;
}

export function listChats() {
  return transact("readonly", (summaries) => result(summaries.getAll()));
}

export function loadChat(id) {
  return transact("readonly", async (summaries, exchanges) => {
    const summary = await result(summaries.get(id));
    return summary && { ...summary, exchanges: await result(exchanges.get(id)) };
  });
}

// Throws a Conflict if another tab has saved the chat since the revision before this one.
export async function saveChat(summary, records) {
  await transact("readwrite", async (summaries, exchanges) => {
    const stored = await result(summaries.get(summary.id));
    if (stored && stored.revision !== summary.revision - 1) throw new Conflict();
    exchanges.put(records, summary.id);
    summaries.put(summary, summary.id);
  });
  channel.postMessage(summary.id);
}

export async function deleteChat(id) {
  await transact("readwrite", (...stores) => stores.forEach((store) => store.delete(id)));
  channel.postMessage(id);
}

// `listener` takes the id of a chat that another tab has saved or deleted.
export function onChangeElsewhere(listener) {
  channel.onmessage = (event) => listener(event.data);
}

export function explain(error) {
  if (error?.name === "QuotaExceededError") return "this browser's storage is full. Delete a chat to make room";
  if (error?.name === "VersionError") return "a newer Outrider has used this browser's storage";
  return `this browser refuses to store it (${error?.name})`;
}
