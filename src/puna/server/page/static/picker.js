// The button that names the open conversation's model, and its menu.

import { current } from "./current.js";
import { $, element, focusPrompt, icon } from "./dom.js";
import { on } from "./events.js";
import { fileSize } from "./format.js";
import { distinctName } from "./model-names.js";
import { chooseModel, modelOf, models, refreshModels } from "./models.js";

let drawn = "";

const labelOf = (name) => distinctName(name, models?.map((model) => model.name) ?? []);

const visionMark = () => element("span", { className: "badge" }, [icon("eye"), "Vision"]);

function choice(model, chosen) {
  const onclick = () => {
    $("models").hidePopover();
    focusPrompt();
    return chooseModel(current, model.name);
  };
  const properties = { title: model.name, disabled: !model.chats, ariaCurrent: model.name === chosen, onclick };
  return element("button", properties, [
    element("span", { className: "name" }, [labelOf(model.name)]),
    ...(model.sees ? [visionMark()] : []),
    element("small", {}, [model.chats ? fileSize(model.size) : "Cannot chat"]),
  ]);
}

function show() {
  const chosen = modelOf(current.conversation);
  const state = JSON.stringify([chosen, models]);
  if (state === drawn) return; // drawing the menu again would lose a click on it
  drawn = state;
  const listed = models?.find(({ name }) => name === chosen);
  $("model-name").textContent = chosen ? labelOf(chosen) : "No model";
  $("model").title = chosen ?? "";
  $("model").hidden = !chosen && !models;
  $("model-sees").hidden = !listed?.sees;
  $("model-missing").hidden = !chosen || !models || Boolean(listed);
  const usableFirst = (models ?? []).toSorted((a, b) => b.chats - a.chats);
  $("choices").replaceChildren(...usableFirst.map((model) => choice(model, chosen)));
}

export function setUpPicker() {
  $("model").onclick = refreshModels;
  on("models", show);
  on("shown", show);
}
