// Code blocks, coloured by what most languages have in common.

import { copyButton, element, replaced } from "./dom.js";

const KEYWORDS = `and as async await break case catch class const continue def default do done elif else enum except
  export false False fi finally fn for from func function if impl import in interface is lambda let match mut new nil
  None not null or package private pub public raise return static struct switch then throw true True try use var void
  while with yield`.split(/\s+/);

const tokens = (comment) =>
  new RegExp(
    [
      `(?<comment>${comment.source})`,
      /(?<string>"""[^]*?(?:"""|$)|"(?:\\.|[^"\\\n])*"?|(?<![\w&<])'(?:\\.|[^'\\\n])*'?)/.source,
      /(?<number>\b\d[\w.]*)/.source,
      `(?<keyword>\\b(?:${KEYWORDS.join("|")})\\b)`,
      /(?<call>\b\w+(?=\())/.source,
    ].join("|"),
    "g",
  );

const LANGUAGES = [
  [/^(py|python|sh|bash|zsh|shell|ruby|r|perl|yaml|yml|toml|dockerfile)$/i, tokens(/(?<!\S)#.*/)],
  [
    /^(c|cpp|c\+\+|cs|csharp|go|java|javascript|jsx?|json|kotlin|php|rust|swift|typescript|tsx?)$/i,
    tokens(/\/\/.*|\/\*[^]*?(?:\*\/|$)/),
  ],
];

function coloured(match) {
  const className = Object.keys(match.groups).find((name) => match.groups[name]);
  return element("span", { className }, [match[0]]);
}

export function codeBlock(text, language) {
  const pattern = LANGUAGES.find(([names]) => names.test(language))?.[1];
  return element("figure", {}, [
    element("figcaption", {}, [language || "text", copyButton(() => text)]),
    element("pre", {}, [element("code", {}, pattern ? replaced(text, pattern, coloured) : [text])]),
  ]);
}
