// A block of code, coloured from Prism's tokens.

import { copies, create, fromTemplate } from "./dom.js";
import Prism from "./vendor/prism.js";

const MOST_COLOURED = 50_000; // characters; a block is coloured again whenever it grows
const ALIASES = new Map([["c++", "cpp"], ["c#", "csharp"], ["golang", "go"], ["rs", "rust"], ["zsh", "bash"]]);

function colour(parent, content, write) {
  for (const token of [content].flat()) {
    if (typeof token === "string") write(parent, token);
    else colour(parent.appendChild(create("span", { className: kinds(token) })), token.content, write);
  }
}

// A prefix keeps the names of a grammar apart from the page's own classes.
const kinds = ({ type, alias = [] }) => [type, alias].flat().map((kind) => `t-${kind}`).join(" ");

export function renderCode({ content, info }, write) {
  const block = fromTemplate("code");
  const language = info.trim().split(/\s/)[0].toLowerCase();
  const name = ALIASES.get(language) ?? language;
  const grammar = Object.hasOwn(Prism.languages, name) && Prism.languages[name];
  const isColoured = typeof grammar === "object" && content.length <= MOST_COLOURED;
  colour(block.querySelector("code"), isColoured ? Prism.tokenize(content, grammar) : content, write);
  block.querySelector("span").textContent = language;
  copies(block.querySelector("button"), () => content.replace(/\n$/, ""));
  return block;
}
