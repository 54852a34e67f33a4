// What this browser keeps. Each conversation has its own entry, so that two tabs do not overwrite each other.

const SETTINGS = "puna.1.settings"; // the number is the version of the format
const CONVERSATION = "puna.1.conversation.";

function write(key, value) {
  try {
    localStorage.setItem(key, JSON.stringify(value));
  } catch (cause) {
    throw new Error("This browser's storage is full, so this was not saved. Delete some conversations.", { cause });
  }
}

const read = (key) => JSON.parse(localStorage.getItem(key));

export const loadSettings = () => read(SETTINGS) ?? {};
export const changeSettings = (changes) => write(SETTINGS, { ...loadSettings(), ...changes });

export const loadConversation = (id) => read(CONVERSATION + id);
export const saveConversation = (it) => write(CONVERSATION + it.id, { ...it, changed: Date.now() });

export function deleteConversation(id) {
  localStorage.removeItem(CONVERSATION + id);
  return images((store) => store.delete(IDBKeyRange.bound([id], [id, []])));
}

// Images would soon fill localStorage, so a message holds only their names.
export const saveImage = (conversation, name, url) => images((store) => store.put(url, [conversation, name]));
export const loadImage = (conversation, name) => images((store) => store.get([conversation, name]));

const done = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function images(use) {
  const opening = indexedDB.open("puna", 1);
  opening.onupgradeneeded = () => opening.result.createObjectStore("images");
  return done(use((await done(opening)).transaction("images", "readwrite").objectStore("images")));
}

export function listConversations() {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(CONVERSATION));
  return keys.map(read).sort((a, b) => b.changed - a.changed);
}
