// Downloads a model. Its panel takes the place of the greeting while no model can chat, and is otherwise in a dialog.

import { pullModel } from "./api.js";
import { current } from "./current.js";
import { $, element, focusPrompt } from "./dom.js";
import { on } from "./events.js";
import { fileSize } from "./format.js";
import { shortName } from "./model-names.js";
import { chooseModel, models, refreshModels } from "./models.js";

const SUGGESTIONS = [
  ["HuggingFaceTB/SmolLM2-360M-Instruct:q8_0", "Small and quick, to try things out", "0.7 GB"],
  ["HuggingFaceTB/SmolLM2-1.7B-Instruct:q8_0", "Gives better answers", "3.4 GB"],
  ["HuggingFaceTB/SmolVLM-256M-Instruct:q8_0", "Answers questions about images", "0.5 GB"],
];
const NEEDS_ADMIN = "Getting a model needs this server's admin key. Enter it in Settings, or use “puna pull” there.";

function showProgress({ status, total, completed = 0 }) {
  const step = status.replace(/^pulling [\da-f]{12}$/, "downloading"); // a file's digest tells the user nothing
  $("pull-status").textContent = total ? `${step} · ${fileSize(completed)} of ${fileSize(total)}` : step;
  if (total) $("pull-bar").value = completed / total;
  else $("pull-bar").removeAttribute("value"); // the bar then shows only that work goes on
}

function showPulling(isPulling) {
  $("pull-progress").hidden = !isPulling;
  $("pull-choices").disabled = isPulling;
}

/** The server lists a model under the full form of its name, so the one that is new is the one that was pulled. */
async function chooseNewModel(askedFrom) {
  const before = new Set(models?.map(({ name }) => name));
  await refreshModels();
  const added = models.find(({ name, chats }) => chats && !before.has(name));
  if (added) await chooseModel(askedFrom, added.name);
}

async function pull(name) {
  const askedFrom = { ...current };
  const controller = new AbortController();
  $("cancel-pull").onclick = () => controller.abort();
  $("pull-problem").textContent = "";
  showProgress({ status: `Looking for ${name}` });
  showPulling(true);
  try {
    for await (const progress of pullModel(name, controller.signal)) showProgress(progress);
    await chooseNewModel(askedFrom);
    $("getting").close();
    focusPrompt();
  } catch (error) {
    const lacksRight = error.status === 403 && error.message.includes("--admin-key");
    if (!controller.signal.aborted) $("pull-problem").textContent = lacksRight ? NEEDS_ADMIN : error.message;
  }
  showPulling(false);
}

function suggestion([name, description, size]) {
  return element("button", { type: "button", className: "outlined", title: name, onclick: () => pull(name) }, [
    element("span", { className: "name" }, [shortName(name), element("small", {}, [description])]),
    element("small", {}, [size]),
  ]);
}

function placePanel() {
  const isFirstUse = models?.every((model) => !model.chats) ?? false;
  $("greeting").hidden = isFirstUse;
  $("first-use").hidden = !isFirstUse;
  const parent = isFirstUse && !$("getting").open ? $("first-use") : $("getting");
  if ($("pull").parentNode !== parent) parent.append($("pull"));
}

export function setUpPulling() {
  $("suggestions").append(...SUGGESTIONS.map(suggestion));
  $("pull").onsubmit = (event) => {
    event.preventDefault();
    return pull($("pull-name").value.trim());
  };
  $("get-model").onclick = () => {
    $("getting").showModal();
    placePanel();
  };
  $("getting").onclose = placePanel;
  on("models", placePanel);
}
