// The Markdown that models write, as DOM nodes. HTML stays text, and an image becomes a link, so nothing is fetched.

import { codeBlock } from "./code.js";
import { element, replaced } from "./dom.js";

const DEEPEST = 12; // what is nested further stays plain text

// Each span has a greatest length, so that marks which never close cost time in proportion to the text.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`{1,3})(?<code>[^`][^]{0,999}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,99}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /(?<url>\bhttps?:\/\/[^\s<>]{0,2000}[\w/=#-])/,
    /(?<mark>\*{1,3}|~~|(?<![\p{L}\p{N}_])_{1,3})(?<marked>[^\s*_][^]{0,999}?)(?<![\s\\])\k<mark>(?![*_]|(?<=_)[\p{L}\p{N}])/u,
  ]
    .map((part) => part.source)
    .join("|"),
  "gu",
);

function link(href, children) {
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, children);
}

function span(match, depth) {
  const { escaped, code, label, target, url, mark, marked } = match.groups;
  if (escaped) return escaped;
  if (code) return element("code", {}, [code]);
  if (url) return link(url, [url]);
  if (target) return /^(https?|mailto):/i.test(target) ? link(target, inline(label || target, depth + 1)) : match[0];
  const tags = mark === "~~" ? ["del"] : [["em"], ["strong"], ["strong", "em"]][mark.length - 1];
  return tags.reduce((children, tag) => [element(tag, {}, children)], inline(marked, depth + 1))[0];
}

function inline(text, depth = 0) {
  return depth > DEEPEST ? [text] : replaced(text, SPAN, (match) => span(match, depth));
}

class Lines {
  #next = 0;

  constructor(lines) {
    this.lines = lines;
  }

  peek(ahead = 0) {
    return this.lines[this.#next + ahead];
  }

  take() {
    return this.lines[this.#next++];
  }

  takeWhile(wanted) {
    const taken = [];
    while (this.peek() !== undefined && wanted(this.peek())) taken.push(this.take());
    return taken;
  }
}

const FENCE = /^( *)(`{3,}(?!.*`)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) {1,4}/;

const indentOf = (line) => line.match(/^ */)[0].length;
const dedent = (line, most) => line.slice(Math.min(most, indentOf(line)));
const cells = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());
const isTable = (lines) => lines.peek(1)?.includes("|") && cells(lines.peek(1)).every((cell) => /^:?-+:?$/.test(cell));

/** One that is still open runs to the end, as it does while a reply streams. */
function fence(lines) {
  const [, indent, marks, language] = lines.take().match(FENCE);
  const closing = new RegExp(`^ {0,${indent.length + 3}}${marks[0]}{${marks.length},}\\s*$`);
  const body = lines.takeWhile((line) => !closing.test(line)).map((line) => dedent(line, indent.length));
  lines.take();
  return codeBlock(body.join("\n"), language);
}

function heading(lines) {
  const [, marks, text] = lines.take().match(HEADING);
  return element(`h${marks.length}`, {}, inline(text.trim()));
}

function rule(lines) {
  lines.take();
  return element("hr");
}

function quote(lines, depth) {
  const body = lines.takeWhile((line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
  return element("blockquote", {}, blocks(body, depth + 1));
}

function list(lines, depth) {
  const start = lines.peek().match(ITEM)[2];
  const node = start ? element("ol", { start }) : element("ul");
  for (let item; (item = lines.peek()?.match(ITEM)) && !item[2] === !start; ) {
    const first = lines.take().slice(item[0].length);
    const rest = lines.takeWhile((line) => !line.trim() || indentOf(line) > item[1].length + 1);
    node.append(element("li", {}, blocks([first, ...rest.map((line) => dedent(line, item[0].length))], depth + 1)));
  }
  return node;
}

function table(lines) {
  const head = lines.take();
  const sides = cells(lines.take()).map((cell) => (!cell.endsWith(":") ? "" : cell[0] === ":" ? "center" : "right"));
  const row = (tag, line) =>
    element("tr", {}, cells(line).map((cell, i) => element(tag, { className: sides[i] ?? "" }, inline(cell))));
  const rows = lines.takeWhile((line) => line.includes("|")).map((line) => row("td", line));
  return element("div", { className: "table" }, [element("table", {}, [row("th", head), ...rows])]);
}

function paragraph(lines) {
  const body = [lines.take(), ...lines.takeWhile((line) => line.trim() && kindOf(lines) === paragraph)];
  return element("p", {}, inline(body.join("\n")));
}

const KINDS = [[FENCE, fence], [HEADING, heading], [RULE, rule], [QUOTE, quote], [ITEM, list]];

function kindOf(lines) {
  return KINDS.find(([opening]) => opening.test(lines.peek()))?.[1] ?? (isTable(lines) ? table : paragraph);
}

function blocks(source, depth) {
  if (depth > DEEPEST) return [element("p", {}, [source.join("\n")])];
  const [lines, nodes] = [new Lines(source), []];
  while (lines.peek() !== undefined) {
    if (lines.peek().trim()) nodes.push(kindOf(lines)(lines, depth));
    else lines.take();
  }
  return nodes;
}

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}
