// How one message looks.

import { copyButton, element, iconButton, patch, submitOnEnter } from "./dom.js";
import { markdown } from "./markdown.js";

const ENDINGS = { length: "cut at the token limit", stopped: "stopped" };

/** `images` are promises of data URLs. */
export function userView(message, images, resend) {
  const picture = (loading) => {
    const image = element("img", { alt: "An attached image" });
    loading.then((url) => (image.src = url));
    return image;
  };
  const edit = () => {
    const cancel = () => node.replaceChildren(...parts);
    node.replaceChildren(editor(message.content, resend, cancel));
    node.querySelector("textarea").focus();
  };
  const parts = [
    element("div", { className: "images" }, images.map(picture)),
    element("div", { className: "bubble", dir: "auto" }, [message.content]),
    element("div", { className: "actions" }, [
      iconButton("edit", "Edit", edit, "changes"),
      copyButton(() => message.content),
    ]),
  ];
  const node = element("article", { className: "user" }, parts);
  return node;
}

function editor(value, resend, cancel) {
  const textarea = element("textarea", { value, required: true, ariaLabel: "Edited message" });
  submitOnEnter(textarea);
  const onsubmit = (event) => {
    event.preventDefault();
    resend(textarea.value);
  };
  return element("form", { onsubmit }, [
    textarea,
    element("div", { className: "buttons" }, [
      element("button", { type: "button", className: "outlined", onclick: cancel }, ["Cancel"]),
      element("button", { className: "primary" }, ["Send again"]),
    ]),
  ]);
}

function figures({ model, tokens, rate, finish }) {
  const count = `${tokens} ${tokens === 1 ? "token" : "tokens"}`;
  return [model, tokens && count, rate && `${rate.toFixed(1)} tokens/s`, ENDINGS[finish]].filter(Boolean).join(" · ");
}

/** The node of a reply, and a function that brings it up to date. */
export function replyView(reply, regenerate) {
  const [thoughts, answer] = [0, 1].map(() => element("div", { className: "markdown", dir: "auto" }));
  const [summary, status] = [element("summary"), element("small")];
  const folded = element("details", {}, [summary, thoughts]);
  const problem = element("p", { className: "problem" });
  const actions = element("div", { className: "actions" }, [
    copyButton(() => reply.content),
    iconButton("again", "Regenerate", regenerate, "changes"),
    status,
  ]);
  const node = element("article", { className: "assistant" }, [folded, answer, problem, actions]);

  function update() {
    node.classList.toggle("writing", !reply.finish);
    folded.hidden = !reply.reasoning;
    summary.textContent = reply.finish || reply.content ? "Reasoning" : "Thinking…";
    patch(thoughts, markdown(reply.reasoning));
    patch(answer, markdown(reply.content));
    problem.textContent = reply.error ?? "";
    status.textContent = figures(reply);
  }

  update();
  return { node, update };
}
