// Markdown to DOM nodes. Nothing is ever parsed as HTML.
// Every line keeps its offset in the source, so that `write(parent, text, offset)` can tint parts of it.

const FENCE = /^\s*(`{3,}|~{3,})[^`]*$/;
const HEADING = /^ {0,3}(#{1,6}) +/;
const RULE = /^ {0,3}([-*_])( *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const BULLET = /^ *(?:[-*+]|(\d{1,9})[.)]) +/;
const DIVIDER = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|#>!+.-])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,999}?)\k<ticks>/,
    /!?\[(?<a>[^[\]]{1,999})\]\((?<url>(?:https?:\/\/|mailto:)[^\s)]{1,1999})\)/,
    /\*\*(?<strong>\S.{0,999}?)\*\*(?!\*)/,
    /~~(?<del>\S.{0,999}?)~~/,
    /(?<!\w)(?<mark>[*_])(?<em>[^\s*_].{0,999}?)(?<!\s)\k<mark>(?!\w)/,
  ]
    .map((part) => part.source)
    .join("|"),
  "gd",
);
const MAX_DEPTH = 12;

const add = (parent, tag) => parent.appendChild(document.createElement(tag));
const from = (line, start) => ({ text: line.text.slice(start), at: line.at + start });
const indent = (line) => line.text.search(/\S|$/);
const isBlank = (line) => !line.text.trim();

export function renderMarkdown(source, write) {
  function inline(parent, { text, at }) {
    let done = 0;
    for (const match of text.matchAll(INLINE)) {
      write(parent, text.slice(done, match.index), at + done);
      const name = ["escaped", "code", "a", "strong", "del", "em"].find((group) => match.groups[group]);
      const inner = { text: match.groups[name], at: at + match.indices.groups[name][0] };
      const element = name === "escaped" ? parent : add(parent, name);
      if (name === "a") Object.assign(element, { href: match.groups.url, target: "_blank", rel: "noreferrer" });
      if (name === "escaped" || name === "code") write(element, inner.text, inner.at);
      else inline(element, inner);
      done = match.index + match[0].length;
    }
    write(parent, text.slice(done), at + done);
  }

  function blocks(parent, lines, depth) {
    let next = 0;
    let paragraph = null;
    const takeWhile = (belongs) => {
      const start = next;
      while (next < lines.length && belongs(lines[next])) next++;
      return lines.slice(start, next);
    };
    while (next < lines.length) {
      const line = lines[next++];
      const open = paragraph;
      paragraph = null;
      let match;
      if (isBlank(line)) continue;
      if ((match = FENCE.exec(line.text))) {
        const code = add(add(parent, "pre"), "code");
        for (const row of takeWhile((row) => !row.text.trim().startsWith(match[1]))) {
          const { text, at } = from(row, Math.min(indent(row), indent(line)));
          write(code, `${text}\n`, at);
        }
        next++;
      } else if ((match = HEADING.exec(line.text))) {
        inline(add(parent, `h${Math.min(match[1].length + 1, 6)}`), from(line, match[0].length));
      } else if (RULE.test(line.text)) {
        add(parent, "hr");
      } else if (depth < MAX_DEPTH && QUOTE.test(line.text)) {
        const rows = [line, ...takeWhile((row) => QUOTE.test(row.text))];
        blocks(add(parent, "blockquote"), rows.map((row) => from(row, QUOTE.exec(row.text)[0].length)), depth + 1);
      } else if (depth < MAX_DEPTH && (match = BULLET.exec(line.text))) {
        const tag = match[1] ? "ol" : "ul";
        const list = parent.lastChild?.localName === tag ? parent.lastChild : add(parent, tag);
        if (match[1] && !list.firstChild) list.start = match[1];
        const width = match[0].length;
        const rest = takeWhile((row) => isBlank(row) || indent(row) > indent(line) + 1);
        const rows = [from(line, width), ...rest.map((row) => from(row, Math.min(indent(row), width)))];
        blocks(add(list, "li"), rows, depth + 1);
      } else if (line.text.includes("|") && DIVIDER.test(lines[next]?.text ?? "")) {
        next++;
        table(add(parent, "table"), [line, ...takeWhile((row) => row.text.includes("|"))]);
      } else {
        if (open) add(open, "br");
        paragraph = open ?? add(parent, "p");
        inline(paragraph, line);
      }
    }
  }

  function table(element, rows) {
    for (const [index, row] of rows.entries()) {
      const cells = add(element, "tr");
      for (const cell of row.text.matchAll(/(?:\\\||[^|])+/g)) {
        const isMargin = !cell[0].trim() && (cell.index === 0 || cell.index + cell[0].length === row.text.length);
        if (!isMargin) inline(add(cells, index ? "td" : "th"), { text: cell[0], at: row.at + cell.index });
      }
    }
  }

  const fragment = document.createDocumentFragment();
  const lines = [...source.matchAll(/^(?<!\r(?=\n)).*/gm)].map((match) => ({ text: match[0], at: match.index }));
  blocks(fragment, lines, 0);
  return fragment;
}
