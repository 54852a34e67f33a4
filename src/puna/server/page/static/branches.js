// What can be done to a message of either kind: go to its siblings, start a new branch, or delete it.

import { deleteBranch, showBranch } from "./conversations.js";
import { element, focusPrompt, iconButton, showNotice } from "./dom.js";
import { modelToAsk } from "./models.js";
import { writeReply } from "./replies.js";
import { followTheEnd } from "./scrolling.js";

/** Arrows between the versions of a message. `update` takes all of them, oldest first. */
export function versionSwitch(message) {
  const position = element("span");
  const previous = iconButton("previous", "Previous version");
  const next = iconButton("next", "Next version");
  const node = element("span", { className: "versions" }, [previous, position, next]);

  function aim(button, sibling) {
    button.disabled = !sibling;
    button.onclick = () => showBranch(message.conversation, sibling.id);
  }

  function update(siblings) {
    const index = siblings.findIndex(({ id }) => id === message.id);
    node.hidden = siblings.length < 2;
    position.textContent = `${index + 1} / ${siblings.length}`;
    aim(previous, siblings[index - 1]);
    aim(next, siblings[index + 1]);
  }

  return { node, update };
}

export function deleteButton(message) {
  const remove = () => confirm("Delete this message and all that follows it?") && deleteBranch(message);
  return iconButton("delete", "Delete message", remove, "changes");
}

let isStarting = false;

/** `addReply` stores the branch for a model and gives its empty reply. A second click in the meantime does nothing. */
export async function startBranch(conversation, addReply) {
  if (isStarting) return;
  isStarting = true;
  showNotice("");
  focusPrompt();
  const storing = modelToAsk(conversation).then(addReply);
  const reply = await storing.finally(() => (isStarting = false));
  followTheEnd();
  if (reply) await writeReply(reply);
}
