// Shows Markdown that the server renders. While a text grows only its tail is sent, and at its end the whole is sent
// once more, for links that are defined later. Text that has not been rendered is shown as it was written.

import { renderMarkdown } from "./api.js";
import { copyAndConfirm } from "./clipboard.js";
import { element } from "./dom.js";
import { patch } from "./patch.js";

const PAUSE_MS = 80;
const PATIENCE_MS = 400; // how long text stays hidden while its rendering is awaited
const FIRST_RETRY_MS = 1000;
const LONGEST_RETRY_MS = 30_000;
// A tail longer than this, such as one huge paragraph, is rendered again only when it has grown by this share.
const SHORT_TAIL = 2000;
const GROWTH = 1 / 8;
const CONTAINERS = "p, ul, ol, li, blockquote, figure, pre";

let wholeTexts = Promise.resolve();

/** Whole texts take turns, so that opening a long conversation leaves the browser's few connections free. */
function renderWhole(text, plain) {
  const answer = wholeTexts.then(() => renderMarkdown({ text, plain }));
  wholeTexts = answer.catch(() => {});
  return answer;
}

function copyCode({ target }) {
  if (!target.matches(".copy-code")) return;
  return copyAndConfirm(target, target.closest("figure").querySelector("pre").textContent.replace(/\n$/, ""));
}

export class MarkdownView {
  node = element("div", { className: "markdown", dir: "auto", onclick: copyCode });
  #unrendered = element("span", { className: "verbatim" }, ["", ""]); // a gap, and the text after it
  #text = "";
  #finished = false;
  #tail = { text: "", path: [0], plain: false };
  #renderedLength = 0;
  #wholeLength = 0; // of the text when it was last rendered whole
  #working = false;
  #hasFailed = false;
  #retryMs = FIRST_RETRY_MS;
  #onRendered;

  /** `onRendered` gets a finished text's rendering, which `restore` takes. */
  constructor(onRendered) {
    this.#onRendered = onRendered;
  }

  restore({ length, nodes }) {
    this.#apply(nodes, [0], length);
    this.#wholeLength = length;
  }

  /** A text only ever grows, so a shorter one is an older copy. */
  update(text, finished) {
    if (text.length < this.#text.length) return;
    this.#text = text;
    this.#finished ||= finished;
    if (!this.#working) this.#work();
    if (!this.#working || this.#unrendered.parentNode) this.#showUnrendered();
  }

  #isDue() {
    if (this.#hasFailed) return false;
    if (this.#finished) return this.#wholeLength < this.#text.length;
    const added = this.#text.length - this.#renderedLength;
    const tailLength = this.#tail.text.length;
    return added > 0 && (tailLength < SHORT_TAIL || added >= tailLength * GROWTH);
  }

  async #work() {
    this.#working = true;
    while (this.#isDue()) {
      const timer = setTimeout(() => this.#showUnrendered(), PATIENCE_MS);
      await (this.#finished ? this.#renderWhole() : this.#renderTail()).catch((error) => this.#fail(error));
      clearTimeout(timer);
      await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
    }
    this.#working = false;
    this.#showUnrendered();
  }

  /** A text that the server refused stays as it was written. After any other failure it is tried again. */
  #fail({ isRefusal }) {
    this.#hasFailed = true;
    this.#showUnrendered();
    if (isRefusal) return;
    setTimeout(() => {
      this.#hasFailed = false;
      if (this.node.isConnected) this.update(this.#text, this.#finished);
    }, this.#retryMs);
    this.#retryMs = Math.min(2 * this.#retryMs, LONGEST_RETRY_MS);
  }

  async #renderTail() {
    const { length } = this.#text;
    const text = this.#tail.text + this.#text.slice(this.#renderedLength);
    const answer = await renderMarkdown({ ...this.#tail, text });
    this.#apply(answer.nodes, this.#tail.path, length);
    this.#tail = answer.tail;
  }

  async #renderWhole() {
    const { length } = this.#text;
    const { nodes, tail } = await renderWhole(this.#text, this.#tail.plain);
    this.restore({ length, nodes });
    this.#tail = tail;
    if (!tail.plain) this.#onRendered?.({ length, nodes });
  }

  #apply(nodes, path, length) {
    const wasShown = Boolean(this.#unrendered.parentNode);
    this.#unrendered.remove();
    this.#unrendered.lastChild.data = "";
    patch(this.node, nodes, path);
    this.#renderedLength = length;
    if (wasShown) this.#showUnrendered();
  }

  #showUnrendered() {
    const shown = this.#unrendered.lastChild;
    const added = this.#text.slice(this.#renderedLength + shown.length);
    if (!added) return;
    shown.appendData(added);
    if (this.#unrendered.parentNode) return;
    let parent = this.node;
    while (parent.lastElementChild?.matches(CONTAINERS)) parent = parent.lastElementChild;
    // Except in code, rendering drops the spaces at the end, and the two parts would run together.
    const rendered = this.#text.slice(0, this.#renderedLength);
    this.#unrendered.firstChild.data = parent.closest("pre") ? "" : rendered.slice(rendered.trimEnd().length);
    parent.append(this.#unrendered);
  }
}
