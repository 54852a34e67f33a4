// Shows the chosen branch of the open conversation.

import { current } from "./current.js";
import { $, element, setChildren } from "./dom.js";
import { on } from "./events.js";
import { questionView } from "./question-view.js";
import { freshest, isUnfinished, watchReply } from "./replies.js";
import { replyView } from "./reply-view.js";
import { followTheEnd, stayHere } from "./scrolling.js";

const contextStart = element("p", { className: "divider" }, ["The messages above no longer fit the model's context"]);

let views = new Map(); // by message id

const viewOf = (message) => views.get(message.id) ?? (message.role === "user" ? questionView : replyView)(message);

function goToTarget() {
  const view = views.get(current.target);
  if (!view) return;
  current.target = null;
  stayHere();
  view.node.scrollIntoView();
}

function show() {
  const { conversation, tree } = current;
  const path = tree.pathTo(conversation?.leaf).map(freshest);
  views = new Map(path.map((message) => [message.id, viewOf(message)]));
  for (const message of path) {
    views.get(message.id).update(message);
    views.get(message.id).versions.update(tree.childrenOf(message.parent));
  }
  const nodes = [...views.values()].map((view) => view.node);
  const leftOut = path.findLast((message) => message.finish && message.omitted && !message.error)?.omitted.oldest;
  setChildren($("messages"), leftOut ? nodes.toSpliced(leftOut, 0, contextStart) : nodes);
  const unfinished = tree.messages.filter(isUnfinished);
  unfinished.forEach(watchReply);
  $("messages").ariaBusy = unfinished.length > 0;
  $("welcome").hidden = path.length > 0;
  document.title = conversation ? `${conversation.title} · puna` : "puna";
  goToTarget();
}

export function setUpThread() {
  on("opened", () => {
    views = new Map();
    $("messages").replaceChildren();
    followTheEnd();
  });
  on("shown", show);
  on("progress", (reply) => views.get(reply.id)?.update(reply));
}
