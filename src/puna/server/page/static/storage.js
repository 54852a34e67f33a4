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
export const deleteConversation = (id) => localStorage.removeItem(CONVERSATION + id);

export function listConversations() {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(CONVERSATION));
  return keys.map(read).sort((a, b) => b.changed - a.changed);
}
