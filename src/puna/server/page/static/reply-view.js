// How a model's reply looks.

import { deleteButton, startBranch, versionSwitch } from "./branches.js";
import { copyButton } from "./clipboard.js";
import { addAnotherReply, loadRendering, saveRendering } from "./conversations.js";
import { element, iconButton } from "./dom.js";
import { counted } from "./format.js";
import { MarkdownView } from "./markdown.js";
import { shortName } from "./model-names.js";
import { stayHere } from "./scrolling.js";

const ENDINGS = { length: "cut at the token limit", stopped: "stopped", interrupted: "interrupted" };
const HIGHEST_RATE = 1e5; // tokens that arrive together take no time that could be measured

function figures({ model, tokens, rate, finish }) {
  const hasRate = tokens > 1 && rate > 0 && rate < HIGHEST_RATE;
  const parts = [
    model && shortName(model),
    tokens && counted(tokens, "token"),
    hasRate && `${rate.toFixed(1)} tokens/s`,
    Object.hasOwn(ENDINGS, finish) && ENDINGS[finish],
  ];
  return parts.filter(Boolean).join(" · ");
}

function omissions({ omitted }) {
  const parts = [
    omitted?.oldest && `the oldest ${counted(omitted.oldest, "message")}, which no longer fit`,
    omitted?.refused && `${counted(omitted.refused, "message")} that the server refused`,
    omitted?.images && `${counted(omitted.images, "image")}, since this model cannot see`,
  ].filter(Boolean);
  return parts.length ? `Left out: ${parts.join("; ")}.` : "";
}

function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function replyView(first) {
  let reply = first;
  let isRestored = false;
  const thoughts = new MarkdownView();
  const answer = new MarkdownView((rendering) => saveRendering(reply, rendering));
  const summary = element("summary", { onclick: stayHere });
  const folded = element("details", { ontoggle: () => update(reply) }, [summary, thoughts.node]);
  const note = element("p", { className: "note" });
  const problem = element("p", { className: "problem" });
  const status = element("small");
  const versions = versionSwitch(reply);
  const regenerate = () => startBranch(reply.conversation, (model) => addAnotherReply(reply, model));
  const actions = element("div", { className: "actions" }, [
    versions.node,
    copyButton(() => reply.content),
    iconButton("again", "Regenerate", regenerate, "changes"),
    deleteButton(reply),
    status,
  ]);
  const node = element("article", { className: "assistant" }, [note, folded, answer.node, problem, actions]);

  function update(latest) {
    reply = latest;
    const finished = Boolean(reply.finish);
    node.classList.toggle("writing", !finished);
    folded.hidden = !reply.reasoning;
    setText(summary, finished || reply.content ? "Reasoning" : "Thinking…");
    setText(note, omissions(reply));
    setText(problem, reply.error ?? "");
    setText(status, figures(reply));
    if (folded.open) thoughts.update(reply.reasoning, finished);
    if (isRestored) answer.update(reply.content, finished);
  }

  /** A stored rendering shows at once, and needs no server. */
  async function restore() {
    const rendering = await loadRendering(reply);
    if (rendering?.length === reply.content.length && reply.finish) answer.restore(rendering);
    isRestored = true;
    update(reply);
  }

  restore();
  return { node, versions, update };
}
