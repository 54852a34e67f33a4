// Copying text.

import { element, icon, iconButton } from "./dom.js";

const CONFIRMATION_MS = 1200;

/** Browsers offer navigator.clipboard only over HTTPS and on loopback, so a phone needs the older command. */
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const focused = document.activeElement;
  const field = element("textarea", { value: text, readOnly: true, className: "unseen" });
  document.body.append(field);
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  focused?.focus();
  if (!copied) throw new Error("This browser refused to copy. Select the text and copy it instead.");
}

export async function copyAndConfirm(button, text) {
  await copy(text);
  button.classList.add("copied");
  setTimeout(() => button.classList.remove("copied"), CONFIRMATION_MS);
}

export function copyButton(readText) {
  const button = iconButton("copy", "Copy", () => copyAndConfirm(button, readText()), "copy");
  button.append(icon("done"));
  return button;
}
