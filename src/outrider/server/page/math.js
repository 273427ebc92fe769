// A formula, set by KaTeX.

import { create } from "./dom.js";
import katex from "./vendor/katex.js";

// Macros that a formula defines, and a count of columns, can ask for any amount of work.
const DEFINES = /\\(?:[gex]?def|(?:future)?let|(?:new|renew|provide)command)(?![A-Za-z])/;
const ODD_BEGIN = /\\begin(?!\s*\{(?:align(?:ed)?at\*?\}\s*\{\d\d?|(?!align(?:ed)?at)[A-Za-z]+\*?)\})/;

// KaTeX gives a few nodes a style attribute, which the page's policy forbids. A script may set the same style.
function deferStyles(node) {
  if (node.attributes?.style) {
    node.attributes["data-style"] = node.attributes.style;
    delete node.attributes.style;
  }
  node.children?.forEach(deferStyles);
}

export function renderMath({ content, meta }) {
  try {
    if (DEFINES.test(content) || ODD_BEGIN.test(content)) throw new Error("This could take too long to set.");
    // With no trust, a formula can make no link, image or class.
    const options = { displayMode: meta.isDisplay, trust: false, strict: "ignore", maxSize: 20 };
    const tree = katex.__renderToDomTree(content, options);
    deferStyles(tree);
    const element = tree.toNode();
    for (const svg of element.querySelectorAll("svg[data-style]")) svg.style.cssText = svg.dataset.style;
    return element;
  } catch (error) {
    return create("code", { textContent: content, title: error.message });
  }
}
