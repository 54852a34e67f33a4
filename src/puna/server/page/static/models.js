// The server's models, what each can do, and which one a conversation asks.

import { listModels } from "./api.js";
import { changeConversation, loadConversation } from "./conversations.js";
import { tellThisTab } from "./events.js";
import { changeSettings, loadSettings } from "./settings.js";

/** Each has a `name` and a `size`, and whether it `chats`, `sees` and `hasTemplate`. Null until they are known. */
export let models = null;

function describe({ name, size, capabilities }) {
  return {
    name,
    size,
    chats: capabilities.includes("completion"),
    sees: capabilities.includes("vision"),
    hasTemplate: capabilities.includes("tools"), // the server offers tools wherever there is a chat template
  };
}

export async function refreshModels() {
  models = (await listModels()).map(describe);
  tellThisTab("models");
}

/** A conversation keeps its own model. A new one gets the one chosen last, or else the first that is made for chat. */
export function modelOf(conversation) {
  const usable = models?.filter((model) => model.chats) ?? [];
  const { model: last } = loadSettings();
  const preferred = usable.find(({ name }) => name === last) ?? usable.find((model) => model.hasTemplate) ?? usable[0];
  return conversation?.model ?? preferred?.name;
}

export async function modelToAsk(id) {
  const { conversation } = await loadConversation(id);
  if (!modelOf(conversation)) await refreshModels();
  const model = modelOf(conversation);
  if (!model) throw new Error("This server has no model that can chat. Get one first.");
  return model;
}

export function chooseModel({ id, conversation }, model) {
  changeSettings({ model });
  tellThisTab("models");
  return conversation && changeConversation(id, { model });
}
