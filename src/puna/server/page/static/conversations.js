// Reading and changing stored conversations. Each change is one transaction on what is stored at that moment, never a
// copy that a tab holds, so no tab can undo another's work or bring back what it deleted.

import { allOf, newId, read, resultOf, STORES, write } from "./database.js";
import { takeDraft } from "./drafts.js";
import { tellAllTabs } from "./events.js";
import { Tree } from "./tree.js";

const TITLE_LENGTH = 100;

const readTree = async (stores, id) => new Tree(await resultOf(stores.messages.getAll(allOf(id))));

const hasMessage = (stores, { conversation, id }) => resultOf(stores.messages.count([conversation, id]));

export function titleFrom({ content, attachments }) {
  const words = content.trim().replace(/\s+/g, " ").slice(0, TITLE_LENGTH).toWellFormed();
  return words || (attachments[0]?.name ?? "Untitled");
}

/** The most recently used come first. */
export async function listConversations() {
  const conversations = await read((stores) => resultOf(stores.conversations.getAll()));
  return conversations.sort((a, b) => b.changed - a.changed);
}

/** `conversation` is undefined until its first message is sent. */
export function loadConversation(id) {
  return read(async (stores) => ({
    conversation: await resultOf(stores.conversations.get(id)),
    tree: await readTree(stores, id),
  }));
}

export const loadFile = (conversation, id) => read((stores) => resultOf(stores.files.get([conversation, id])));

/** Calls `work` with the stores and the conversation's record, which it may change. A deleted one is left alone. */
async function update(id, work) {
  const result = await write(async (stores) => {
    const conversation = await resultOf(stores.conversations.get(id));
    if (!conversation) return undefined;
    const result = await work(stores, conversation);
    stores.conversations.put(conversation);
    return result;
  });
  tellAllTabs("changed", id);
  return result;
}

export function changeConversation(id, changes) {
  return update(id, (_, conversation) => Object.assign(conversation, changes));
}

/** Shows the newest branch that goes through a message, unless the present branch does. */
export function showBranch(id, messageId) {
  return update(id, async (stores, conversation) => {
    const tree = await readTree(stores, id);
    const isShown = tree.pathTo(conversation.leaf).some((message) => message.id === messageId);
    if (tree.get(messageId) && !isShown) conversation.leaf = tree.newestLeaf(messageId);
  });
}

function append(stores, conversation, parent, fields) {
  const message = { conversation: conversation.id, id: newId(), parent, created: Date.now(), ...fields };
  stores.messages.put(message);
  conversation.leaf = message.id;
  conversation.changed = message.created;
  return message;
}

function appendReply(stores, conversation, parent, model) {
  conversation.model = model;
  return append(stores, conversation, parent, { role: "assistant", content: "", reasoning: "", model });
}

function appendTurn(stores, conversation, parent, { content, attachments }, model) {
  const question = append(stores, conversation, parent, { role: "user", content, attachments });
  return appendReply(stores, conversation, question.id, model);
}

/** Turns the draft into a message. This and the next two give the empty reply that they add, or nothing. */
export async function addTurn(id, content, model) {
  const reply = await write(async (stores) => {
    const question = { content, attachments: await takeDraft(stores, id, content) };
    if (!content.trim() && !question.attachments.length) return undefined;
    const stored = await resultOf(stores.conversations.get(id));
    const conversation = stored ?? { id, title: titleFrom(question), leaf: null };
    const reply = appendTurn(stores, conversation, conversation.leaf, question, model);
    stores.conversations.put(conversation);
    return reply;
  });
  tellAllTabs("draft", id);
  tellAllTabs("changed", id);
  return reply;
}

export function addEditedTurn(original, question, model) {
  return update(original.conversation, async (stores, conversation) => {
    if (await hasMessage(stores, original)) return appendTurn(stores, conversation, original.parent, question, model);
  });
}

/** A reply that failed before its first word is not worth a branch, so the new one takes its place. */
export function addAnotherReply({ conversation: id, id: replyId }, model) {
  return update(id, async (stores, conversation) => {
    const tree = await readTree(stores, id);
    const old = tree.get(replyId);
    if (!old) return undefined;
    if (!old.content && !old.reasoning && !tree.childrenOf(old.id).length) stores.messages.delete([id, old.id]);
    return appendReply(stores, conversation, old.parent, model);
  });
}

/** Whether it was saved, which it is not once it has been deleted. */
export function saveReply(reply) {
  return write(async (stores) => {
    const exists = await hasMessage(stores, reply);
    if (exists) stores.messages.put(reply);
    return Boolean(exists);
  });
}

/** For a tab that is closing, and so cannot wait to read anything first. */
export const saveReplyAtOnce = (reply) => write((stores) => void stores.messages.put(reply));

export function markInterrupted({ conversation, id }) {
  return update(conversation, async (stores) => {
    const reply = await resultOf(stores.messages.get([conversation, id]));
    if (reply && !reply.finish) stores.messages.put({ ...reply, finish: "interrupted" });
  });
}

export function loadRendering({ conversation, id }) {
  return read((stores) => resultOf(stores.renderings.get([conversation, id])));
}

export function saveRendering({ conversation, id }, rendering) {
  return write(async (stores) => {
    if (await hasMessage(stores, { conversation, id })) stores.renderings.put({ conversation, id, ...rendering });
  });
}

/** Deletes a message, all that follows it, and the files that only they have. */
export function deleteBranch(message) {
  const id = message.conversation;
  return update(id, async (stores, conversation) => {
    const doomed = [message, ...(await readTree(stores, id)).descendantsOf(message.id)];
    for (const each of doomed) {
      stores.messages.delete([id, each.id]);
      stores.renderings.delete([id, each.id]);
    }
    const rest = await readTree(stores, id);
    const kept = new Set(fileIdsOf(rest.messages));
    for (const file of fileIdsOf(doomed).filter((file) => !kept.has(file))) stores.files.delete([id, file]);
    if (!rest.get(conversation.leaf)) conversation.leaf = rest.newestLeaf(message.parent);
  });
}

const fileIdsOf = (messages) => messages.flatMap(({ attachments = [] }) => attachments.map((file) => file.id));

export async function deleteConversation(id) {
  await write((stores) => {
    for (const name of STORES) stores[name].delete(name === "conversations" ? id : allOf(id));
  });
  tellAllTabs("deleted", id);
}

/** Adds the records that are not stored yet, and changes none that are. Gives the number of new messages. */
export async function mergeConversation(conversation, messages, files) {
  const merge = async (stores) => {
    const known = await readTree(stores, conversation.id);
    const added = messages.filter((message) => !known.get(message.id));
    const knownFiles = new Set((await resultOf(stores.files.getAllKeys(allOf(conversation.id)))).map(([, id]) => id));
    for (const message of added) stores.messages.put(message);
    for (const file of files.filter(({ id }) => !knownFiles.has(id))) stores.files.put(file);
    const stored = await resultOf(stores.conversations.get(conversation.id));
    if (!stored || stored.changed < conversation.changed) stores.conversations.put(conversation);
    return added.length;
  };
  const count = await write(merge, { durability: "strict" }); // the caller may delete the only other copy
  tellAllTabs("changed", conversation.id);
  return count;
}
