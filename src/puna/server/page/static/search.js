// Finds conversations by their titles and by the messages of all their branches.

import { read, resultOf } from "./database.js";

const CONTEXT_BEFORE = 16; // characters of an excerpt
const CONTEXT_AFTER = 60;

function excerpt(text, match) {
  const start = Math.max(0, match.index - CONTEXT_BEFORE);
  const end = match.index + match[0].length;
  return {
    before: (start ? "…" : "") + text.slice(start, match.index),
    found: match[0],
    after: text.slice(end, end + CONTEXT_AFTER),
  };
}

/** The conversations that have the phrase, in any letter case. A `hit` is its first place in a message. */
export async function search(conversations, phrase) {
  const pattern = new RegExp(phrase.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replace(/\s+/g, "\\s+"), "iu");
  const hits = new Map();
  for (const message of await read((stores) => resultOf(stores.messages.getAll()))) {
    const text = [message.content, ...(message.attachments ?? []).map((file) => file.name)].join(" ");
    const match = !hits.has(message.conversation) && pattern.exec(text);
    if (match) hits.set(message.conversation, { message: message.id, ...excerpt(text, match) });
  }
  return conversations
    .filter(({ id, title }) => hits.has(id) || pattern.test(title))
    .map((conversation) => ({ ...conversation, hit: hits.get(conversation.id) }));
}
