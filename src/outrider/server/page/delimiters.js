// The rules by which markdown-it finds TeX.

const MOST_LENGTH = 4000;
const CLOSERS = { $$: "$$", "\\[": "\\]", "\\(": "\\)" };
// As in pandoc, a lone dollar hugs its formula and no digit follows it, so "$5 or $6" stays money.
const DOLLARS = /^\$(?!\s)((?:\\.|[^\\$\n`])+)(?<!\s)\$(?!\d)/;

// The formula at the start of a text: its length there, its TeX, and whether it is set on a line of its own.
function match(text) {
  const opener = text.slice(0, 2);
  if (!Object.hasOwn(CLOSERS, opener)) {
    const found = DOLLARS.exec(text);
    return found && { length: found[0].length, tex: found[1], isDisplay: false };
  }
  const end = text.indexOf(CLOSERS[opener], 2);
  return end > 2 && { length: end + 2, tex: text.slice(2, end), isDisplay: opener !== "\\(" };
}

function push(state, { tex, isDisplay }) {
  return Object.assign(state.push("math", "", 0), { content: tex, meta: { isDisplay } });
}

function inlineRule(state, isSilent) {
  if (!"$\\".includes(state.src[state.pos])) return false;
  const found = match(state.src.slice(state.pos, Math.min(state.posMax, state.pos + MOST_LENGTH)));
  if (!found) return false;
  if (!isSilent) push(state, found);
  state.pos += found.length;
  return true;
}

// Within a formula of several lines, "- x" is no list and "=" is no heading.
function blockRule(state, first, end, isSilent) {
  const line = (index) => state.src.slice(state.bMarks[index] + state.tShift[index], state.eMarks[index]).trimEnd();
  if (state.sCount[first] - state.blkIndent >= 4 || !/^(\$\$|\\\[)/.test(line(first))) return false;
  let text = "";
  for (let last = first; last < end && text.length < MOST_LENGTH && !state.isEmpty(last); last++) {
    text += (text && "\n") + line(last);
    const found = match(text);
    if (!found) continue;
    if (found.length < text.length) return false;
    if (isSilent) return true;
    push(state, found).map = [first, (state.line = last + 1)];
    return true;
  }
  return false;
}

export function findMath(parser) {
  parser.inline.ruler.before("escape", "math", inlineRule);
  parser.block.ruler.before("table", "math", blockRule, { alt: ["paragraph", "blockquote", "list"] });
}
