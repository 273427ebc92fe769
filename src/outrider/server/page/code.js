// A block of code, coloured from Prism's tokens.

import { copies, create, fromTemplate } from "./dom.js";

function colour(parent, content, write) {
  for (const token of [content].flat()) {
    if (typeof token === "string") write(parent, token);
    else colour(parent.appendChild(create("span", { className: kinds(token) })), token.content, write);
  }
}

// A prefix keeps the names of a grammar apart from the page's own classes.
const kinds = ({ type, alias = [] }) => [type, alias].flat().map((kind) => `t-${kind}`).join(" ");

export const languageOf = ({ info }) => info.trim().split(/\s/)[0].toLowerCase();

export function renderCode(token, write) {
  const { content, coloured } = token;
  const block = fromTemplate("code");
  colour(block.querySelector("code"), coloured ?? content, write);
  block.querySelector("span").textContent = languageOf(token);
  copies(block.querySelector("button"), () => content.replace(/\n$/, ""));
  return block;
}
