// The conversation that this tab shows. The address names it as #ID, or as #ID/MESSAGE to go to one of its messages.

import { loadConversation, showBranch } from "./conversations.js";
import { isId, newId } from "./database.js";
import { findUnsentChat } from "./drafts.js";
import { on, tellThisTab } from "./events.js";
import { Tree } from "./tree.js";

/** `conversation` is its record, which a new chat lacks. `target` is the id of a message to scroll to. */
export const current = { id: null, conversation: undefined, tree: new Tree([]), target: null };

let newChatId = null;

async function load() {
  const { id } = current;
  const loaded = await loadConversation(id);
  if (id !== current.id) return;
  Object.assign(current, loaded);
  if (current.conversation && !location.hash) history.replaceState(null, "", `#${id}`);
  tellThisTab("shown");
}

function open() {
  const [named, message] = location.hash.slice(1).split("/");
  const id = isId(named) ? named : newChatId;
  if (isId(named)) history.replaceState(null, "", `#${id}`);
  else history.replaceState({ newChatId }, "", location.pathname); // so that a reload finds the same draft
  if (id !== current.id) {
    Object.assign(current, { id, conversation: undefined, tree: new Tree([]) });
    tellThisTab("opened");
  }
  current.target = message;
  if (message) showBranch(id, message);
  load();
}

export function openNewChat() {
  if (location.hash) history.pushState(null, "", location.pathname);
  open();
}

export async function setUpNavigation() {
  const remembered = history.state?.newChatId;
  newChatId = remembered ?? (await findUnsentChat()) ?? newId();
  on("shown", () => current.conversation && retire(current.id));
  on("changed", (id) => {
    retire(id);
    if (id === current.id) load();
  });
  on("deleted", (id) => id === current.id && openNewChat());
  addEventListener("hashchange", open);
  addEventListener("pageshow", (event) => event.persisted && load());
  open();
}

/** Once the new chat has been sent, the next one needs an id of its own. */
function retire(id) {
  if (id === newChatId) newChatId = newId();
}
