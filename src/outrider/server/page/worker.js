// Parses Markdown and code, off the page's thread: both libraries take minutes over some texts.

import { findMath } from "./delimiters.js";
import MarkdownIt from "./vendor/markdown-it.js";
import Prism from "./vendor/prism.js";

// What the page can lay out. Each row of a table gets all its header's cells, so a short text can have millions.
const [MOST_TOKENS, MOST_DEPTH] = [200_000, 64];
const MOST_COLOURED = 50_000; // characters; a block is coloured again whenever it grows
const ALIASES = new Map([["c++", "cpp"], ["c#", "csharp"], ["golang", "go"], ["rs", "rust"], ["zsh", "bash"]]);

// A reference's definition would vanish, and a model's list of sources looks like one.
const parser = new MarkdownIt().disable("reference").use(findMath);
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);

// The outermost blocks, each with its tokens, its text and the offset of that. Those whose texts begin `shown` are
// only counted.
function parse(source, shown) {
  const tokens = parser.parse(source, {});
  const all = tokens.flatMap((token) => [token, ...(token.children ?? [])]);
  if (all.length > MOST_TOKENS || all.some(({ level }) => level > MOST_DEPTH)) return null;
  const starts = [0, ...[...source.matchAll(/\r\n?|\n/g)].map((end) => end.index + end[0].length), source.length];
  const found = [];
  for (const token of tokens) {
    if (token.level === 0 && token.nesting >= 0) found.push({ tokens: [], at: starts[token.map[0]] });
    found.at(-1).tokens.push(token);
  }
  const blocks = found.map((block, index) => ({ ...block, text: source.slice(block.at, found[index + 1]?.at) }));
  let numKept = 0;
  while (numKept < blocks.length && blocks[numKept].text === shown[numKept]) numKept++;
  return { numKept, blocks: blocks.slice(numKept) };
}

function colour(code, language) {
  const name = ALIASES.get(language) ?? language;
  const grammar = Object.hasOwn(Prism.languages, name) && Prism.languages[name];
  return typeof grammar === "object" && code.length <= MOST_COLOURED ? Prism.tokenize(code, grammar) : [code];
}

onmessage = ({ data: [name, ...values] }) => postMessage({ parse, colour }[name](...values));
postMessage(true); // it has loaded
