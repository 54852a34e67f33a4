// One conversation in the sidebar: its link, and the buttons that rename, export and delete it.

import { exportConversations } from "./archive.js";
import { changeConversation, deleteConversation } from "./conversations.js";
import { element, focusPrompt, iconButton } from "./dom.js";

/** Enter or leaving the field keeps the new title, and Escape the old one. */
function rename(entry, { id, title }) {
  const field = element("input", { value: title, ariaLabel: "Title", maxLength: 200 });
  field.onkeydown = (event) => {
    if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
    event.preventDefault();
    if (event.key === "Escape") field.value = title;
    field.blur();
    focusPrompt();
  };
  field.onblur = () => {
    field.onblur = null;
    field.remove();
    return changeConversation(id, { title: field.value.trim() || title });
  };
  entry.append(field);
  field.focus();
  field.select();
}

const excerpt = ({ before, found, after }) => element("small", {}, [before, element("mark", {}, [found]), after]);

export function entryView(conversation) {
  const { id, title, hit } = conversation;
  const href = hit ? `#${id}/${hit.message}` : `#${id}`;
  const entry = element("li", { className: "entry" }, [
    element("a", { href, title, dir: "auto" }, [title, ...(hit ? [excerpt(hit)] : [])]),
    element("span", { className: "tools" }, [
      iconButton("edit", "Rename", () => rename(entry, conversation)),
      iconButton("export", "Export", () => exportConversations([id], title)),
      iconButton("delete", "Delete", () => confirm(`Delete “${title}”?`) && deleteConversation(id)),
    ]),
  ]);
  return entry;
}
