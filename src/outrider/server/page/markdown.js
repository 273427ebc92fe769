// Markdown to DOM nodes, from markdown-it's tokens. Nothing is ever parsed as HTML.

import { languageOf, renderCode } from "./code.js";
import { create, following } from "./dom.js";
import { inWorker } from "./jobs.js";
import { renderMath } from "./math.js";

const attributes = (token) => Object.fromEntries(token.attrs ?? []);
const link = (href) => create("a", { href, title: href, target: "_blank", rel: "noreferrer" });

function open(token) {
  const { href, start, style } = attributes(token);
  if (token.tag === "a") return link(href);
  if (token.type === "heading_open") return create(`h${Math.min(Number(token.tag[1]) + 1, 6)}`);
  const element = create(token.tag);
  if (start !== undefined) element.start = start;
  if (style) element.className = style.replace("text-align:", "align-");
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
    else if (token.type === "image") write(parent.appendChild(link(attributes(token).src)), token.content || "image");
    else write(parent, token.content);
  }
  return root;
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
// Once the worker has given up on a text, that is shown with no colours, or as it was written.
export class MarkdownView {
  #element;
  #source = "";
  #texts = []; // of the element's children
  #parses = true;
  #colours = true;

  constructor(element) {
    this.#element = element;
  }

  // Makes the next `show` draw every block.
  forget() {
    [this.#source, this.#texts] = ["", []];
  }

  // `isDrafted` takes an offset in the source. A call must end before the next begins.
  async show(source, isDrafted) {
    if (source === this.#source) return;
    this.#source = source;
    const parsed = this.#parses && (await inWorker("parse", source, this.#texts));
    this.#parses = Boolean(parsed);
    if (!parsed) return this.#replace(0, create("p", { className: "plain", textContent: source }));
    const { numKept, blocks } = parsed;
    for (const token of blocks.flatMap(({ tokens }) => tokens).filter(({ type }) => type === "fence")) {
      if (this.#colours) token.coloured = await inWorker("colour", token.content, languageOf(token));
      this.#colours = Boolean(token.coloured);
    }
    const fresh = document.createDocumentFragment();
    for (const block of blocks) build(fresh, block.tokens, writer(block, isDrafted));
    this.#replace(numKept, fresh);
    this.#texts = [...this.#texts.slice(0, numKept), ...blocks.map(({ text }) => text)];
  }

  #replace(numKept, fresh) {
    following(this.#element, () => {
      for (const child of [...this.#element.children].slice(numKept)) child.remove();
      this.#element.append(fresh);
    });
  }
}
