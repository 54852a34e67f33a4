// The open conversation, and the controls around it.

import { complete, listModels } from "./api.js";
import * as attachments from "./attachments.js";
import { element, iconButton, submitOnEnter } from "./dom.js";
import { replyView, userView } from "./messages.js";
import * as storage from "./storage.js";

const $ = (id) => document.getElementById(id);
const NEAR_THE_END = 80; // pixels within which the view follows a growing reply

const newName = () => crypto.getRandomValues(new Uint32Array(2)).join("");

let conversation;
let running = null; // the reply on its way: its controller, and a promise of its end

async function stop() {
  running?.controller.abort();
  await running?.ended;
}

async function open() {
  await stop();
  conversation = storage.loadConversation(location.hash.slice(1)) ?? { id: newName(), messages: [] };
  $("sidebar").hidePopover();
  showMessages();
  showSaved();
}

function save() {
  try {
    storage.saveConversation(conversation);
  } catch (error) {
    report(error);
  }
  showSaved();
}

function report(error) {
  $("notice").textContent = error.message;
}

const imagesOf = ({ images = [] }) => images.map((name) => storage.loadImage(conversation.id, name));

function showMessages() {
  const view = (message, i) =>
    message.role === "user"
      ? userView(message, imagesOf(message), (text) => ask(text, message.images, i))
      : replyView(message, () => answer(i)).node;
  $("messages").replaceChildren(...conversation.messages.map(view));
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

function showSaved() {
  const entry = ({ id, messages }) => {
    const title = messages[0].content.slice(0, 100) || "An image";
    return element("li", {}, [
      element("a", { href: `#${id}`, ariaCurrent: id === conversation.id ? "page" : null }, [title]),
      iconButton("delete", "Delete", () => confirm(`Delete “${title}”?`) && remove(id)),
    ]);
  };
  $("saved").replaceChildren(...storage.listConversations().map(entry));
}

async function remove(id) {
  if (id === conversation.id) await startNew();
  const deleting = storage.deleteConversation(id);
  showSaved();
  await deleting;
}

async function startNew() {
  await stop();
  history.pushState(null, "", location.pathname);
  await open();
  $("prompt").focus();
}

/** Put a message at a place in the conversation, instead of all that was there and after. */
async function ask(content, images, place) {
  await stop();
  conversation.messages.splice(place, Infinity, { role: "user", content, images });
  answer(place + 1);
}

function answer(place) {
  const controller = new AbortController();
  conversation.messages.length = place;
  history.replaceState(null, "", `#${conversation.id}`);
  $("notice").textContent = "";
  save();
  showMessages();
  setRunning({ controller, ended: write(controller.signal).finally(() => setRunning(null)) });
}

function setRunning(value) {
  running = value;
  $("messages").ariaBusy = $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
}

async function write(signal) {
  const { messages } = conversation;
  const [place, earlier] = [messages.length, [...messages]];
  const reply = { role: "assistant", model: $("model").value, content: "", reasoning: "", tokens: 0 };
  const view = replyView(reply, () => answer(place));
  const redraw = oncePerFrame(() => following(view.update));
  messages.push(reply);
  following(() => $("messages").append(view.node));
  try {
    const shown = earlier.map(async (message) => ({ ...message, images: await Promise.all(imagesOf(message)) }));
    await complete(reply, await Promise.all(shown), storage.loadSettings(), signal, redraw);
  } catch (error) {
    if (!signal.aborted) reply.error = error.message;
  }
  reply.finish ??= signal.aborted ? "stopped" : "ended";
  following(view.update);
  save();
}

function following(change) {
  const view = $("scroller");
  const follows = view.scrollHeight - view.scrollTop - view.clientHeight < NEAR_THE_END;
  change();
  if (follows) view.scrollTop = view.scrollHeight;
}

function oncePerFrame(draw) {
  let frame;
  return () => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(draw);
  };
}

async function applySettings() {
  const { theme = "", key, model } = storage.loadSettings();
  document.documentElement.dataset.theme = theme;
  const names = await listModels(key);
  $("model").replaceChildren(...names.map((name) => new Option(name, name, false, name === model)));
  $("notice").textContent = names.length ? "" : "This server has no models. Get one with “puna pull”, then reload.";
}

const settingsForm = $("settings").firstElementChild;

$("open-settings").onclick = () => {
  const settings = storage.loadSettings();
  for (const field of settingsForm.querySelectorAll("[name]")) field.value = settings[field.name] ?? "";
  $("settings").showModal();
};
$("cancel-settings").onclick = () => $("settings").close();
settingsForm.onsubmit = async () => {
  storage.changeSettings(Object.fromEntries(new FormData(settingsForm)));
  await applySettings();
};
$("model").onchange = async () => storage.changeSettings({ model: $("model").value });
$("composer").onsubmit = async (event) => {
  event.preventDefault();
  const text = $("prompt").value;
  if (running || !(text.trim() || attachments.any())) return;
  $("prompt").value = "";
  const urls = await attachments.take();
  const names = urls.map(newName);
  await Promise.all(urls.map((url, i) => storage.saveImage(conversation.id, names[i], url)));
  await ask(text, names, conversation.messages.length);
};
$("stop").onclick = stop;
$("new").onclick = startNew;
submitOnEnter($("prompt"));
addEventListener("hashchange", open);
addEventListener("pagehide", () => {
  if (!running) return;
  conversation.messages.at(-1).finish ??= "stopped";
  save();
});
addEventListener("storage", showSaved);
addEventListener("unhandledrejection", (event) => report(event.reason));

open();
applySettings();
