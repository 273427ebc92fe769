// Markdown to DOM nodes, from markdown-it's tokens. Nothing is ever parsed as HTML.

import { renderCode } from "./code.js";
import { create } from "./dom.js";
import { findMath, renderMath } from "./math.js";
import MarkdownIt from "./vendor/markdown-it.js";

// A reference's definition would vanish, and a model's list of sources looks like one.
const parser = new MarkdownIt().disable("reference").use(findMath);
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);

const link = (href) => create("a", { href, title: href, target: "_blank", rel: "noreferrer" });

function open(token) {
  if (token.tag === "a") return link(token.attrGet("href"));
  if (token.type === "heading_open") return create(`h${Math.min(Number(token.tag[1]) + 1, 6)}`);
  const element = create(token.tag);
  if (token.attrGet("start") !== null) element.start = token.attrGet("start");
  if (token.attrGet("style")) element.className = token.attrGet("style").replace("text-align:", "align-");
  return element;
}

function build(root, tokens, write) {
  const parents = [root];
  for (const token of tokens.filter((token) => !token.hidden)) {
    const parent = parents.at(-1);
    if (token.nesting > 0) parents.push(parent.appendChild(open(token)));
    else if (token.nesting < 0) parents.pop();
    else if (token.type === "inline") build(parent, token.children, write);
    else if (token.type === "math") parent.append(renderMath(token));
    else if (token.type === "fence" || token.type === "code_block") parent.append(renderCode(token, write));
    else if (token.type === "code_inline") write(parent.appendChild(create("code")), token.content);
    else if (token.tag === "br" || token.tag === "hr") parent.append(create(token.tag));
    // An image would be fetched, so it becomes a link.
    else if (token.type === "image") write(parent.appendChild(link(token.attrGet("src"))), token.content || "image");
    else write(parent, token.content);
  }
  return root;
}

// The outermost blocks, each with its tokens, its text and the offset of that.
function blocks(source) {
  const starts = [0, ...[...source.matchAll(/\r\n?|\n/g)].map((end) => end.index + end[0].length), source.length];
  const found = [];
  for (const token of parser.parse(source, {})) {
    if (token.level === 0 && token.nesting >= 0) found.push({ tokens: [], at: starts[token.map[0]] });
    found.at(-1).tokens.push(token);
  }
  return found.map((block, index) => ({ ...block, text: source.slice(block.at, found[index + 1]?.at) }));
}

// Tokens do not say where they were. They come in order, so each line of one is looked for after the last.
function writer(block, isDrafted) {
  let searched = 0;
  return (parent, text) => {
    for (const line of text.split(/(?<=\n)/)) {
      const at = block.text.indexOf(line, searched);
      if (at >= 0) searched = at + line.length;
      const isTinted = (index) => at >= 0 && isDrafted(block.at + at + index);
      for (let first = 0, end = 0; first < line.length; first = end) {
        while (end < line.length && isTinted(end) === isTinted(first)) end++;
        const run = line.slice(first, end);
        parent.append(isTinted(first) ? create("span", { className: "drafted", textContent: run }) : run);
      }
    }
  };
}

// An element that shows a growing text. A block that has not changed is left alone, with any selection in it.
export class MarkdownView {
  #element;
  #texts = []; // of the element's children

  constructor(element) {
    this.#element = element;
  }

  // `isDrafted` takes an offset in the source.
  show(source, isDrafted) {
    const all = blocks(source);
    let kept = 0;
    while (kept < all.length && all[kept].text === this.#texts[kept]) kept++;
    while (this.#element.children.length > kept) this.#element.lastChild.remove();
    for (const block of all.slice(kept)) {
      this.#element.append(build(document.createDocumentFragment(), block.tokens, writer(block, isDrafted)));
    }
    this.#texts = all.map((block) => block.text);
  }
}
