// Adds files that are chosen, pasted or dropped to the draft of the conversation that was open at that moment.

import { attachmentView } from "./attachment-view.js";
import { current } from "./current.js";
import { $, element, focusPrompt, setChildren, showNotice } from "./dom.js";
import { addDraftFile, removeDraftFile } from "./drafts.js";
import { on } from "./events.js";
import { readAttachment } from "./files.js";

const firstOpened = new Promise((resolve) => on("opened", resolve));
const reading = new Set(); // each has a conversation, a placeholder, and a promise of the file's being in the draft
let lastRead = Promise.resolve();
let views = new Map();

const readingFor = (conversation) => [...reading].filter((job) => job.conversation === conversation);

/** Rejects if one of the files that are still being read turns out to be unfit. */
export const attachmentsRead = (conversation) => Promise.all(readingFor(conversation).map((job) => job.added));

function showList() {
  setChildren($("attached"), [...views.values(), ...readingFor(current.id).map((job) => job.placeholder)]);
}

export function showAttachments(attachments) {
  const conversation = current.id;
  const create = (attachment) =>
    attachmentView(conversation, attachment, () => {
      focusPrompt();
      return removeDraftFile(conversation, attachment.id);
    });
  views = new Map(attachments.map((attachment) => [attachment.id, views.get(attachment.id) ?? create(attachment)]));
  showList();
}

/** Files are read one at a time, which keeps their order and bounds the memory of decoded photos. */
async function attach(files) {
  if (!current.id) await firstOpened;
  const conversation = current.id;
  showNotice("");
  for (const file of files) {
    const added = lastRead.then(async () => addDraftFile(conversation, await readAttachment(file)));
    const job = { conversation, added, placeholder: element("li", { className: "reading", title: file.name }) };
    reading.add(job);
    lastRead = added
      .catch((error) => showNotice(error.message))
      .then(() => {
        reading.delete(job);
        showList();
      });
  }
  showList();
  focusPrompt();
}

function takeFiles(event, { files }) {
  if (!files.length) return;
  event.preventDefault();
  attach([...files]);
}

export function setUpAttaching() {
  $("attach").onclick = () => $("files").click();
  $("files").onchange = () => {
    attach([...$("files").files]);
    $("files").value = ""; // so that the same file can be chosen again
  };
  addEventListener("paste", (event) => {
    // Text that is copied from a document often comes with a picture of itself.
    const { types } = event.clipboardData;
    if (!(types.includes("text/html") && types.includes("text/plain"))) takeFiles(event, event.clipboardData);
  });
  addEventListener("drop", (event) => takeFiles(event, event.dataTransfer));
  addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
}
