// The browser's database. docs/chat-page.md describes its records.

export const VERSION = 2;

// All but the first are keyed by conversation and id. A message is a record of its own, so that two tabs which add to
// one conversation cannot overwrite each other.
export const STORES = ["conversations", "messages", "files", "drafts", "renderings"];

let idCount = 0;

/** Ids sort by the time at which they were made. */
export function newId() {
  idCount += 1;
  const [random] = crypto.getRandomValues(new Uint32Array(1));
  return Date.now().toString(36) + idCount.toString(36).padStart(4, "0") + random.toString(36);
}

export const isId = (value) => typeof value === "string" && /^[\w-]+$/.test(value);

/** The range of a conversation's records. An array sorts after every string. */
export const allOf = (conversation) => IDBKeyRange.bound([conversation], [conversation, []]);

export function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function connect() {
  // Version 1 has the name "puna". A tab that still has it open would block an upgrade in place.
  const request = indexedDB.open("puna.chats", VERSION);
  request.onupgradeneeded = () => {
    for (const name of STORES) {
      request.result.createObjectStore(name, { keyPath: name === "conversations" ? "id" : ["conversation", "id"] });
    }
  };
  const database = await resultOf(request);
  database.onversionchange = () => database.close();
  return database;
}

const connection = connect();

function explained(cause) {
  const isFull = cause?.name === "QuotaExceededError";
  const message = isFull
    ? "This browser's storage is full, so this was not saved. Delete some conversations."
    : `This browser's storage failed: ${cause?.message ?? "the change was undone"}. Reload the page.`;
  return new Error(message, { cause });
}

async function transact(mode, work, options) {
  const transaction = (await connection).transaction(STORES, mode, options);
  const ended = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const stores = Object.fromEntries(STORES.map((name) => [name, transaction.objectStore(name)]));
  const committed = (async () => {
    const result = await work(stores);
    transaction.commit(); // now, so that a last write survives the closing of the tab
    return result;
  })();
  const [result] = await Promise.all([committed, ended]);
  return result;
}

function rethrow(cause) {
  throw explained(cause);
}

/** `work` gets the stores by name, and may wait only for their requests. */
export const read = (work) => transact("readonly", work).catch(rethrow);
export const write = (work, options) => transact("readwrite", work, options).catch(rethrow);
