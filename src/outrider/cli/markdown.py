"""Renders Markdown on a terminal while it is still being written."""

import re
import time
from collections.abc import Iterable
from itertools import pairwise
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.segment import Segment, SegmentLines
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text
from rich.theme import Theme

from outrider.cli import output

_LEAST_PAUSE_SECONDS, _MOST_PAUSE_SECONDS = 0.05, 0.5
_PAUSE_PER_DRAWING = 10  # the model wants the cores, so drawing gets about a tenth of one
# As on the page, a lone dollar hugs its formula and no digit follows it.
_FORMULA = re.compile(r"(?s)\\\(.+?\\\)|\\\[.+?\\\]|\$\$.+?\$\$|\$(?!\s)[^$`\n]+(?<!\s)\$(?!\d)")
_MOST_FORMULA_LENGTH = 4000
_THEME = Theme({"markdown.code": "cyan", "markdown.code_block": "none"})  # with no background, as that may be light

_Line = list[Segment]


def _keep_formula(state: StateInline, is_silent: bool) -> bool:
    """Leaves TeX as it was written. As Markdown, it would lose backslashes and stars."""
    match = _FORMULA.match(state.src, state.pos, min(state.posMax, state.pos + _MOST_FORMULA_LENGTH))
    if match:
        state.pos = match.end()
        if not is_silent:
            state.pending += match[0]
    return bool(match)


# rich would leave out HTML, such as the <int> of vector<int>, and the addresses of images and references.
_PARSER = MarkdownIt("js-default").disable(["image", "reference"])
_PARSER.inline.ruler.before("escape", "formula", _keep_formula)


class MarkdownStream:
    """Prints a text as it grows. Only its last block is drawn again; those before it are left to scroll."""

    def __init__(self) -> None:
        self._console = Console(theme=_THEME)
        self._live = Live(
            console=self._console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        self._source = ""  # from the start of the last block
        self._has_blocks = False
        self._due_at = 0.0

    def write(self, text: str) -> None:
        self._source += output.defused(text.replace("\r", ""))
        if time.monotonic() >= self._due_at:
            began = time.thread_time()
            self._draw(is_final=False)
            pause = max(_LEAST_PAUSE_SECONDS, _PAUSE_PER_DRAWING * (time.thread_time() - began))
            self._due_at = time.monotonic() + min(pause, _MOST_PAUSE_SECONDS)

    def close(self) -> None:
        try:
            self._draw(is_final=True)
        finally:
            self._live.stop()

    def _draw(self, *, is_final: bool) -> None:
        """It changes nothing until it has rendered, so `close` has all the text if Ctrl-C comes meanwhile."""
        *ended, last = _split(self._source, is_final)
        fixed: list[_Line] = []
        for block in ended:
            fixed += self._render(block, has_gap=self._has_blocks or bool(fixed))
        has_blocks = self._has_blocks or bool(fixed)
        # The cursor cannot go back above the screen, so of a taller block only the end shows until it is whole.
        live = self._render(last, has_gap=has_blocks)[-max(1, self._console.height - 2) :]
        self._source, self._has_blocks = last, has_blocks
        self._live.start()
        joined = [[*[Segment.line()] * bool(index), *line] for index, line in enumerate(live)]
        with self._console:  # in one write, which does not flicker
            self._live.update(SegmentLines(joined), refresh=True)
            if fixed:
                self._console.print(SegmentLines(fixed, new_lines=True))  # it goes above the live lines

    def _render(self, source: str, *, has_gap: bool) -> list[_Line]:
        block = _Markdown(source)
        lines = self._console.render_lines(block, pad=False)
        if _count_letters(segment.text for line in lines for segment in line) < block.num_letters:
            lines = self._console.render_lines(Text(source), pad=False)  # rich leaves out what has no room
        lines = [_trimmed(line) for line in lines]
        shown = [index for index, line in enumerate(lines) if line]
        return [*[[]] * has_gap, *lines[shown[0] : shown[-1] + 1]] if shown else []


def _split(source: str, is_final: bool) -> list[str]:
    """The blocks that have ended, and then the rest. Only a whole line ends one, as "2" may yet be a list's "2."."""
    lines = source.split("\n")
    tokens = _PARSER.parse("\n".join(lines if is_final else lines[:-1]))
    starts = [token.map[0] for token in tokens if token.level == 0 and token.map][1:] + [len(lines)] * is_final
    return ["\n".join(lines[start:end]) for start, end in pairwise([0, *starts, len(lines)])]


def _count_letters(texts: Iterable[str]) -> int:
    return sum(map(str.isalnum, "".join(texts)))


def _trimmed(line: _Line) -> _Line:
    """Without the spaces that fill it, which a copy would have, and with no control that an entity spelled."""
    while line and not line[-1].text.strip():
        line = line[:-1]
    line = [*line[:-1], line[-1]._replace(text=line[-1].text.rstrip())] if line else []
    return [segment._replace(text=output.defused(segment.text)) for segment in line]


class _Code(markdown.CodeBlock):
    """With no margin, so that it can be copied."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme=self.theme, word_wrap=True)


class _Heading(markdown.Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Text.assemble(self.text, style="bold")


class _Table(markdown.TableElement):
    """Its cells wrap, where rich would cut a long word."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


class _Markdown(markdown.Markdown):
    elements: ClassVar = {
        **markdown.Markdown.elements,
        "fence": _Code,
        "code_block": _Code,
        "heading_open": _Heading,
        "table_open": _Table,
    }

    def __init__(self, source: str) -> None:
        super().__init__("", code_theme="ansi_dark", hyperlinks=False)  # a link shows where it leads
        self.parsed: list[Token] = _PARSER.parse(source)
        for token in self.parsed:
            for child in token.children or ():
                if child.type == "softbreak":  # a model means its line ends, as in a poem
                    child.type = "hardbreak"
        self.num_letters = _count_letters(leaf.content for token in self.parsed for leaf in token.children or [token])
