// How an attachment looks, in a draft or a message. Pressing it shows it whole.

import { loadFile } from "./conversations.js";
import { $, element, icon, iconButton } from "./dom.js";

async function picture(conversation, { id, name }) {
  const file = await loadFile(conversation, id);
  // An imported file could hold any address.
  return element("img", { alt: name, ...(file?.data.startsWith("data:image/") && { src: file.data }) });
}

async function preview(conversation, attachment) {
  const content =
    attachment.kind === "image"
      ? await picture(conversation, attachment)
      : element("pre", {}, [(await loadFile(conversation, attachment.id))?.data ?? ""]);
  $("preview-title").textContent = attachment.name;
  $("preview-content").replaceChildren(content);
  $("preview").showModal();
}

/** With `onRemove`, it has a button for that. */
export function attachmentView(conversation, attachment, onRemove) {
  const { name, kind } = attachment;
  const button = element("button", { type: "button", title: name, onclick: () => preview(conversation, attachment) });
  if (kind === "image") picture(conversation, attachment).then((image) => button.append(image));
  else button.append(icon("file"), element("span", {}, [name]));
  const removal = onRemove ? [iconButton("remove", `Remove ${name}`, onRemove, "remove")] : [];
  return element("li", { className: kind }, [button, ...removal]);
}
