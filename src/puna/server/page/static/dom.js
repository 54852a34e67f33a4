// Every node is made here, and strings only ever become text nodes.

const SVG = "http://www.w3.org/2000/svg";

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

function icon(name) {
  const svg = document.createElementNS(SVG, "svg");
  svg.appendChild(document.createElementNS(SVG, "use")).setAttribute("href", `#i-${name}`);
  return svg;
}

export function iconButton(name, label, onclick, kind = "") {
  return element("button", { className: `icon ${kind}`, title: label, ariaLabel: label, onclick }, [icon(name)]);
}

export function copyButton(text) {
  const button = iconButton("copy", "Copy", async () => {
    await navigator.clipboard.writeText(text());
    button.replaceChildren(icon("done"));
    setTimeout(() => button.replaceChildren(icon("copy")), 1200);
  });
  button.hidden = !navigator.clipboard; // browsers offer it only on HTTPS and loopback
  return button;
}

/** Replace only the children that differ, so that a selection or a scrolled block survives a streaming reply. */
export function patch(parent, children) {
  const old = [...parent.children];
  children.forEach((child, i) => {
    if (!old[i]) parent.append(child);
    else if (!old[i].isEqualNode(child)) old[i].replaceWith(child);
  });
  for (const child of old.slice(children.length)) child.remove();
}

/** The text between a pattern's matches, and what `convert` makes of each match. */
export function replaced(text, pattern, convert) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(pattern)) {
    nodes.push(text.slice(end, match.index), convert(match));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

/** Enter submits, except with Shift, inside an input method, or on a touch keyboard, which has no Shift-Enter. */
export function submitOnEnter(textarea) {
  textarea.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(hover: none)").matches) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  };
}
