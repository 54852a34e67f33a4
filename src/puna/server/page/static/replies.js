// Streams replies into the database. A reply belongs to the tab that asked for it, whichever conversation that shows.

import { chat } from "./api.js";
import { loadConversation, markInterrupted, saveReply, saveReplyAtOnce } from "./conversations.js";
import { on, tellAllTabs, tellOtherTabs, tellThisTab } from "./events.js";
import { buildPrompt } from "./prompt.js";

const SAVE_MS = 200;
const SAVED_PER_MS = 100; // characters; a long reply is saved less often, which keeps the total cost linear
const ROLL_CALL_MS = 2000;

const writing = new Map(); // from a reply's id to the reply and its controller
const watched = new Map(); // from the id of another tab's reply to whether that tab answered the last roll call

/** This tab's own copy of a reply is newer than the stored one. */
export const freshest = (message) => writing.get(message.id)?.reply ?? message;

export const isUnfinished = (message) => message.role === "assistant" && !freshest(message).finish;

/** Gives a function that saves the reply soon, and shows it to the other tabs. */
function saver(reply, controller) {
  let timer = null;
  const save = async () => {
    timer = null;
    if (reply.finish) return;
    tellOtherTabs("progress", reply);
    if (!(await saveReply(reply))) controller.abort();
  };
  return () => {
    timer ??= setTimeout(save, Math.max(SAVE_MS, (reply.content.length + reply.reasoning.length) / SAVED_PER_MS));
  };
}

function noteFigures(reply, { done_reason, eval_count, eval_duration }) {
  reply.finish = done_reason;
  reply.tokens = eval_count;
  reply.rate = (eval_count - 1) / (eval_duration / 1e9); // the clock starts at the first token
}

async function receive(reply, controller) {
  const { tree } = await loadConversation(reply.conversation);
  const { turns, omitted } = await buildPrompt(tree.pathTo(reply.parent), reply.model, controller.signal);
  const saveSoon = saver(reply, controller);
  reply.omitted = omitted(0);
  for await (const item of chat(reply.model, turns, controller.signal)) {
    reply.content += item.message.content;
    reply.reasoning += item.message.thinking ?? "";
    if (item.dropped_messages) reply.omitted = omitted(item.dropped_messages);
    if (item.done) noteFigures(reply, item);
    else tellThisTab("progress", reply);
    saveSoon();
  }
}

/** Fills in an empty reply that has just been stored. */
export async function writeReply(reply) {
  const controller = new AbortController();
  writing.set(reply.id, { reply, controller });
  try {
    await receive(reply, controller);
  } catch (error) {
    const { aborted } = controller.signal;
    reply.finish = aborted ? "stopped" : "failed";
    if (!aborted) reply.error = error.message;
    if (error.isRefusal) reply.refused = true;
  }
  try {
    await saveReply(reply);
    writing.delete(reply.id); // if saving fails, this copy stays in view
  } finally {
    tellAllTabs("changed", reply.conversation);
  }
}

/** Marks an unfinished reply as interrupted once no tab answers for it, as after a crash. */
export async function watchReply(reply) {
  if (writing.has(reply.id) || watched.has(reply.id)) return;
  do {
    watched.set(reply.id, false);
    tellOtherTabs("roll call", reply.id);
    await new Promise((resolve) => setTimeout(resolve, ROLL_CALL_MS));
  } while (watched.get(reply.id));
  watched.delete(reply.id);
  if (!writing.has(reply.id)) await markInterrupted(reply);
}

function stop(conversation) {
  for (const { reply, controller } of writing.values()) {
    if (reply.conversation === conversation) controller.abort();
  }
}

function saveBeforeLeaving() {
  for (const { reply } of writing.values()) saveReplyAtOnce({ finish: "interrupted", ...reply });
}

on("stop", stop);
on("deleted", stop);
on("roll call", (id) => writing.has(id) && tellOtherTabs("present", id));
on("present", (id) => watched.has(id) && watched.set(id, true));
addEventListener("pagehide", saveBeforeLeaving);
