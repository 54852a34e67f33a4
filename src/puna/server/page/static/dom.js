// Helpers that make nodes. Strings only ever become text nodes.

const SVG = "http://www.w3.org/2000/svg";

export const $ = (id) => document.getElementById(id);

export const hasKeyboard = () => !matchMedia("(hover: none) and (pointer: coarse)").matches;

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

export function icon(name) {
  const svg = document.createElementNS(SVG, "svg");
  svg.appendChild(document.createElementNS(SVG, "use")).setAttribute("href", `#i-${name}`);
  return svg;
}

export function iconButton(name, label, onclick, kind = "") {
  const properties = { type: "button", className: `icon ${kind}`, title: label, ariaLabel: label, onclick };
  return element("button", properties, [icon(name)]);
}

/** Like replaceChildren, but nodes that stay are not moved, so they keep their focus and selection. */
export function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) {
    if (!wanted.has(child)) child.remove();
  }
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}

/** Enter submits, except with Shift, inside an input method, or on a touch keyboard, which has no Shift-Enter. */
export function submitOnEnter(textarea) {
  textarea.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasKeyboard()) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

/** On a touch screen this does nothing, since the keyboard would come up and cover the reply. */
export function focusPrompt() {
  if (hasKeyboard()) $("prompt").focus();
}

export function showNotice(text) {
  $("notice").textContent = text;
}
