// How the user's message looks, and its editor.

import { attachmentView } from "./attachment-view.js";
import { deleteButton, startBranch, versionSwitch } from "./branches.js";
import { copyButton } from "./clipboard.js";
import { addEditedTurn } from "./conversations.js";
import { element, focusPrompt, iconButton, submitOnEnter } from "./dom.js";

// An unsent edit waits in its tab, while another conversation or branch is shown and through a reload.
const editKey = ({ conversation, id }) => `puna.2.edit.${conversation}.${id}`;

function editor(message, close) {
  const { content, attachments } = JSON.parse(sessionStorage.getItem(editKey(message))) ?? message;
  const kept = new Set(attachments);
  const edited = () => ({ content: textarea.value, attachments: [...kept] });
  const remember = () => sessionStorage.setItem(editKey(message), JSON.stringify(edited()));
  const removable = (attachment) => {
    const view = attachmentView(message.conversation, attachment, () => {
      kept.delete(attachment);
      view.remove();
      textarea.required = !kept.size;
      remember();
    });
    return view;
  };
  const textarea = element("textarea", { value: content, required: !kept.size, ariaLabel: "Edited message" });
  const onsubmit = (event) => {
    event.preventDefault();
    const question = edited();
    if (!(question.content.trim() || kept.size) || textarea.closest("[aria-busy=true]")) return;
    return startBranch(message.conversation, async (model) => {
      const reply = await addEditedTurn(message, question, model);
      close();
      return reply;
    });
  };
  textarea.oninput = remember;
  submitOnEnter(textarea);
  return element("form", { onsubmit, onkeydown: (event) => void (event.key === "Escape" && close()) }, [
    element("ul", { className: "attachments" }, attachments.map(removable)),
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
  if (sessionStorage.getItem(editKey(message))) node.replaceChildren(editor(message, close));

  function close() {
    sessionStorage.removeItem(editKey(message));
    node.replaceChildren(...parts);
    focusPrompt();
  }

  function edit() {
    node.replaceChildren(editor(message, close));
    node.querySelector("textarea").focus();
  }

  return { node, versions, update() {} };
}
