// How the user's message looks, and its editor.

import { attachmentView } from "./attachment-view.js";
import { deleteButton, startBranch, versionSwitch } from "./branches.js";
import { copyButton } from "./clipboard.js";
import { addEditedTurn } from "./conversations.js";
import { element, focusPrompt, iconButton, submitOnEnter } from "./dom.js";

function editor(message, close) {
  const kept = new Set(message.attachments);
  const removable = (attachment) => {
    const view = attachmentView(message.conversation, attachment, () => {
      kept.delete(attachment);
      view.remove();
      textarea.required = !kept.size;
    });
    return view;
  };
  const textarea = element("textarea", { value: message.content, required: !kept.size, ariaLabel: "Edited message" });
  const onsubmit = (event) => {
    event.preventDefault();
    const question = { content: textarea.value, attachments: [...kept] };
    if (!(question.content.trim() || kept.size) || textarea.closest("[aria-busy=true]")) return;
    return startBranch(message.conversation, async (model) => {
      const reply = await addEditedTurn(message, question, model);
      close();
      return reply;
    });
  };
  submitOnEnter(textarea);
  return element("form", { onsubmit, onkeydown: (event) => void (event.key === "Escape" && close()) }, [
    element("ul", { className: "attachments" }, message.attachments.map(removable)),
    textarea,
    element("div", { className: "buttons" }, [
      element("button", { type: "button", className: "outlined", onclick: close }, ["Cancel"]),
      element("button", { className: "primary changes" }, ["Send again"]),
    ]),
  ]);
}

export function questionView(message) {
  const versions = versionSwitch(message);
  const attachments = message.attachments.map((attachment) => attachmentView(message.conversation, attachment));
  const parts = [
    element("ul", { className: "attachments" }, attachments),
    element("div", { className: "bubble", dir: "auto" }, [message.content]),
    element("div", { className: "actions" }, [
      copyButton(() => message.content),
      iconButton("edit", "Edit", edit, "changes"),
      deleteButton(message),
      versions.node,
    ]),
  ];
  const node = element("article", { className: "user" }, parts);

  function edit() {
    const close = () => {
      node.replaceChildren(...parts);
      focusPrompt();
    };
    node.replaceChildren(editor(message, close));
    node.querySelector("textarea").focus();
  }

  return { node, versions, update() {} };
}
