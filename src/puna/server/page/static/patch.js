// Makes the document match the server's elements, each of which is a string or [tag, attributes, children].
// Nodes that have not changed are kept, so that a selection, a scrolled block or a click survives a streaming reply.

const HTML = "http://www.w3.org/1999/xhtml";
const MATHML = "http://www.w3.org/1998/Math/MathML";

const signatures = new WeakMap(); // the tag and attributes that each element was made with

function patchText(parent, old, text) {
  if (old?.nodeType !== Node.TEXT_NODE) return place(parent, old, document.createTextNode(text));
  if (!text.startsWith(old.data)) old.data = text;
  else if (text.length > old.length) old.appendData(text.slice(old.length));
  return old;
}

function patchElement(parent, old, [tag, attributes, children]) {
  const signature = JSON.stringify([tag, attributes]);
  let node = old;
  if (signatures.get(old) !== signature) {
    const isMath = tag === "math" || parent.namespaceURI === MATHML;
    node = place(parent, old, document.createElementNS(isMath ? MATHML : HTML, tag));
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    signatures.set(node, signature);
  }
  patchFrom(node, node.firstChild, children);
  return node;
}

function place(parent, old, node) {
  if (old) old.replaceWith(node);
  else parent.append(node);
  return node;
}

function patchFrom(parent, first, nodes) {
  let old = first;
  for (const node of nodes) {
    old = (typeof node === "string" ? patchText : patchElement)(parent, old, node).nextSibling;
  }
  while (old) {
    const next = old.nextSibling;
    old.remove();
    old = next;
  }
}

/** Puts nodes at a path of child indices. Along a longer path, the first node continues the element that is there. */
export function patch(parent, nodes, [index, ...deeper] = [0]) {
  const old = parent.childNodes[index];
  if (!deeper.length) return patchFrom(parent, old, nodes);
  const [continued, ...rest] = nodes;
  patch(old, continued?.[2] ?? [], deeper);
  patchFrom(parent, old.nextSibling, rest);
}
