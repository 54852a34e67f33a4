// What waits to be sent in each conversation: one record for the text, and one for each attachment.

import { allOf, newId, read, resultOf, write } from "./database.js";
import { tellAllTabs, tellOtherTabs } from "./events.js";

const TEXT = "text"; // the id of the text's record

async function readDraft(stores, conversation) {
  const records = await resultOf(stores.drafts.getAll(allOf(conversation)));
  return {
    text: records.find(({ id }) => id === TEXT)?.text ?? "",
    attachments: records.filter(({ id }) => id !== TEXT).map(({ id, name, kind }) => ({ id, name, kind })),
  };
}

export const loadDraft = (conversation) => read((stores) => readDraft(stores, conversation));

export async function saveDraftText(conversation, text) {
  await write((stores) => {
    if (text) stores.drafts.put({ conversation, id: TEXT, text });
    else stores.drafts.delete([conversation, TEXT]);
  });
  tellOtherTabs("draft", conversation);
}

export async function addDraftFile(conversation, { name, kind, data }) {
  const id = newId();
  await write((stores) => {
    stores.files.put({ conversation, id, data });
    stores.drafts.put({ conversation, id, name, kind });
  });
  tellAllTabs("draft", conversation);
}

export async function removeDraftFile(conversation, id) {
  await write(async (stores) => {
    if (!(await resultOf(stores.drafts.count([conversation, id])))) return; // it was sent, and its message needs it
    stores.files.delete([conversation, id]);
    stores.drafts.delete([conversation, id]);
  });
  tellAllTabs("draft", conversation);
}

/** Empties a draft within the transaction that sends it, and gives its attachments. Text typed since then stays. */
export async function takeDraft(stores, conversation, sentText) {
  const { text, attachments } = await readDraft(stores, conversation);
  if (text === sentText) stores.drafts.delete([conversation, TEXT]);
  for (const { id } of attachments) stores.drafts.delete([conversation, id]);
  return attachments;
}

/** The id of the newest chat that has a draft but has never been sent, if there is one. */
export function findUnsentChat() {
  return read(async (stores) => {
    const sent = new Set(await resultOf(stores.conversations.getAllKeys()));
    const keys = await resultOf(stores.drafts.getAllKeys());
    return keys.map(([conversation]) => conversation).findLast((conversation) => !sent.has(conversation));
  });
}
