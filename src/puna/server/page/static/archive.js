// Export and import: one JSON file with every branch and attachment of some conversations.

import { mergeConversation } from "./conversations.js";
import { allOf, isId, read, resultOf, VERSION } from "./database.js";
import { element } from "./dom.js";
import { Tree } from "./tree.js";

const FORMAT = "puna-conversations";
const DOWNLOAD_MS = 60_000; // how long the browser may take to start saving the file

const isText = (value) => typeof value === "string";
const isNumber = Number.isFinite;
const optional = (check) => (value) => value === undefined || value === null || check(value);
const listOf = (check) => (value) => Array.isArray(value) && value.every(check);
const shaped = (checks) => (value) => Object.entries(checks).every(([name, check]) => check(value?.[name]));

const COMMON = { id: isId, parent: optional(isId), created: isNumber, content: isText };
const isAttachment = shaped({ id: isId, name: isText, kind: (kind) => kind === "image" || kind === "text" });
const isQuestion = shaped({ ...COMMON, role: (role) => role === "user", attachments: listOf(isAttachment) });
const isReply = shaped({
  ...COMMON,
  role: (role) => role === "assistant",
  reasoning: isText,
  attachments: (attachments) => attachments === undefined,
  model: optional(isText),
  finish: optional(isText),
  error: optional(isText),
  tokens: optional(isNumber),
  rate: optional(isNumber),
  omitted: optional(shaped({ oldest: isNumber, refused: isNumber, images: isNumber })),
});
const hasFields = shaped({
  id: isId,
  title: isText,
  model: optional(isText),
  leaf: optional(isId),
  changed: isNumber,
  messages: listOf((message) => isQuestion(message) || isReply(message)),
  files: listOf(shaped({ id: isId, data: isText })),
});

/** Whether the messages form one tree, with no repeated id, missing parent or cycle, that ends at the leaf. */
function isTree({ messages, leaf }) {
  if (new Set(messages.map(({ id }) => id)).size !== messages.length) return false;
  const tree = new Tree(messages);
  return tree.descendantsOf(null).length === messages.length && (!messages.length || Boolean(tree.get(leaf)));
}

function readWhole(id) {
  const unowned = (records) => records.map(({ conversation, ...record }) => record);
  return read(async (stores) => ({
    ...(await resultOf(stores.conversations.get(id))),
    messages: unowned(await resultOf(stores.messages.getAll(allOf(id)))),
    files: unowned(await resultOf(stores.files.getAll(allOf(id)))),
  }));
}

export async function exportConversations(ids, title) {
  const parts = [];
  for (const id of ids) parts.push(parts.length ? ",\n" : "", JSON.stringify(await readWhole(id)));
  const head = `{"format":"${FORMAT}","version":${VERSION},"conversations":[\n`;
  const href = URL.createObjectURL(new Blob([head, ...parts, "\n]}\n"], { type: "application/json" }));
  element("a", { href, download: `${title.slice(0, 60)}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
}

async function readArchive(file) {
  const archive = await new Response(file).json().catch(() => null);
  if (archive?.format !== FORMAT || !Array.isArray(archive.conversations)) {
    throw new Error(`${file.name} is not a whole file of conversations that this page exported.`);
  }
  if (archive.version !== VERSION) {
    throw new Error(`${file.name} has version ${archive.version} of the format, but this page reads ${VERSION}.`);
  }
  const damaged = archive.conversations.findIndex((each) => !hasFields(each) || !isTree(each));
  if (damaged >= 0) throw new Error(`Conversation ${damaged + 1} in ${file.name} is damaged, so none was imported.`);
  return archive.conversations;
}

/** Gives the number of conversations that were new or gained messages. */
export async function importConversations(file) {
  let count = 0;
  for (const { messages, files, ...conversation } of await readArchive(file)) {
    const owned = (records) => records.map((record) => ({ ...record, conversation: conversation.id }));
    if (await mergeConversation(conversation, owned(messages), owned(files))) count += 1;
  }
  return count;
}
