// Moves conversations of version 1 into the database. Each was a list of messages in localStorage, with its images in
// the database "puna". The old copy is removed only once the new one is on the disk.

import { mergeConversation, titleFrom } from "./conversations.js";
import { allOf, resultOf } from "./database.js";

const PREFIX = "puna.1.conversation.";

/** FNV-1a. The same history always gets the same ids, so two tabs may migrate at once. */
function hash(text) {
  let value = 0x811c9dc5;
  for (let i = 0; i < text.length; i++) value = Math.imul(value ^ text.charCodeAt(i), 0x01000193);
  return (value >>> 0).toString(36);
}

function convertMessages({ id: conversation, messages, changed }) {
  let parent = null;
  return messages.map((old, index) => {
    const { images = [], ...fields } = old;
    const id = `${index}-${hash(parent + JSON.stringify(old))}`;
    const message = { ...fields, conversation, id, parent, created: changed };
    if (old.role === "user") message.attachments = images.map((id) => ({ id, name: "An image", kind: "image" }));
    else message.finish ??= "interrupted";
    parent = id;
    return message;
  });
}

async function readImages(database, conversation) {
  const store = database.transaction("images").objectStore("images");
  const requests = [store.getAllKeys(allOf(conversation)), store.getAll(allOf(conversation))];
  const [keys, urls] = await Promise.all(requests.map(resultOf));
  return keys.map(([, id], index) => ({ conversation, id, data: urls[index] }));
}

async function migrateConversation(database, key) {
  const old = JSON.parse(localStorage.getItem(key));
  if (!old) return; // another tab was quicker
  const messages = convertMessages(old);
  const conversation = {
    id: old.id,
    title: titleFrom(messages[0]),
    model: messages.findLast((message) => message.model)?.model,
    leaf: messages.at(-1).id,
    changed: old.changed,
  };
  await mergeConversation(conversation, messages, await readImages(database, old.id));
  localStorage.removeItem(key);
  await resultOf(database.transaction("images", "readwrite").objectStore("images").delete(allOf(old.id)));
}

/** A conversation that cannot be moved stays where it is, and is tried again at the next start. */
export async function migrate() {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
  if (!keys.length) return;
  const opening = indexedDB.open("puna", 1);
  opening.onupgradeneeded = () => opening.result.createObjectStore("images");
  const database = await resultOf(opening);
  const failures = [];
  for (const key of keys) await migrateConversation(database, key).catch((error) => failures.push(error));
  database.close();
  if (failures.length) throw new Error(`An older conversation could not be opened. ${failures[0].message}`);
}
