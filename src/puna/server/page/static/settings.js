// The settings that all conversations share, and their dialog.

import { $, focusPrompt } from "./dom.js";

const KEY = "puna.1.settings"; // the number is the version of the format

export const loadSettings = () => JSON.parse(localStorage.getItem(KEY)) ?? {};

export function changeSettings(changes) {
  localStorage.setItem(KEY, JSON.stringify({ ...loadSettings(), ...changes }));
}

function applyTheme() {
  document.documentElement.dataset.theme = loadSettings().theme ?? "";
}

export function setUpSettings(onSave) {
  const form = $("settings").firstElementChild;
  $("open-settings").onclick = () => {
    const settings = loadSettings();
    for (const field of form.querySelectorAll("[name]")) field.value = settings[field.name] ?? "";
    $("settings").showModal();
  };
  $("cancel-settings").onclick = () => $("settings").close();
  $("settings").onclose = focusPrompt;
  form.onsubmit = () => {
    changeSettings(Object.fromEntries(new FormData(form)));
    applyTheme();
    onSave();
  };
  addEventListener("storage", applyTheme);
  applyTheme();
}
