// The message box: its draft, and the buttons that send and stop.

import { attachmentsRead, showAttachments } from "./attaching.js";
import { addTurn } from "./conversations.js";
import { current } from "./current.js";
import { $, focusPrompt, showNotice, submitOnEnter } from "./dom.js";
import { loadDraft, saveDraftText } from "./drafts.js";
import { on, tellAllTabs } from "./events.js";
import { modelToAsk } from "./models.js";
import { isUnfinished, writeReply } from "./replies.js";
import { followTheEnd } from "./scrolling.js";

const DOUBLE_CLICK_MS = 500;

const sending = new Set(); // the conversations whose message waits for its attachments or its model
let edits = 0; // counts them, so that a draft which was read before one does not undo it

const isBusy = () => sending.has(current.id) || current.tree.messages.some(isUnfinished);

async function showDraft() {
  const { id } = current;
  const editsBefore = edits;
  const { text, attachments } = await loadDraft(id);
  if (id !== current.id) return;
  showAttachments(attachments);
  if (edits === editsBefore && !sending.has(id) && $("prompt").value !== text) $("prompt").value = text;
}

function showButtons() {
  const isWriting = current.tree.messages.some(isUnfinished);
  $("send").hidden = isWriting;
  $("stop").hidden = !isWriting;
}

/** Until the message is stored its draft stays, so a failure or a reload loses nothing. */
async function storeTurn(id, text) {
  sending.add(id);
  try {
    const [model] = await Promise.all([modelToAsk(id), attachmentsRead(id)]);
    return await addTurn(id, text, model);
  } catch (error) {
    if (id === current.id) putBack(text);
    throw error;
  } finally {
    sending.delete(id);
  }
}

function putBack(text) {
  $("prompt").value = [text, $("prompt").value].filter(Boolean).join("\n");
  saveDraft();
}

function saveDraft() {
  edits += 1;
  return saveDraftText(current.id, $("prompt").value);
}

async function send(event) {
  event.preventDefault();
  const text = $("prompt").value;
  focusPrompt();
  if (isBusy() || !(text.trim() || $("attached").children.length)) return;
  $("prompt").value = "";
  edits += 1;
  showNotice("");
  followTheEnd();
  navigator.storage?.persist(); // or the browser may evict the conversations when the disk is short of space
  const reply = await storeTurn(current.id, text);
  if (reply) await writeReply(reply);
}

/** Stop takes the place of Send, so the second click of a double click or tap would land on it. */
function guardStop() {
  $("stop").ariaDisabled = "true";
  setTimeout(() => ($("stop").ariaDisabled = null), DOUBLE_CLICK_MS);
}

function stop(event) {
  focusPrompt();
  if (!$("stop").ariaDisabled && event.detail < 2) tellAllTabs("stop", current.id);
}

export function setUpComposer() {
  $("composer").onsubmit = send;
  $("send").onclick = guardStop;
  $("stop").onclick = stop;
  $("prompt").oninput = saveDraft;
  submitOnEnter($("prompt"));
  on("opened", () => {
    $("prompt").disabled = false;
    $("prompt").value = "";
    showAttachments([]);
    showDraft();
    focusPrompt();
  });
  on("draft", (id) => id === current.id && showDraft());
  on("shown", showButtons);
}
