"""Ends a completion of code where it leaves the cursor's block."""

from collections.abc import Sequence

from outrider.text.stream import StopStrings


class IndentStop(StopStrings):
    """Also cuts the text at the first new line with fewer than `least_indent` spaces or tabs. `found` is then empty."""

    def __init__(self, stops: Sequence[str], least_indent: int) -> None:
        super().__init__(stops)
        self._least_indent = least_indent
        self._indent: int | None = None  # of a line that has had nothing else yet

    def release(self, new_text: str, *, final: bool) -> str:
        for index, character in enumerate(new_text if self.found is None else ""):
            if self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._least_indent:
                piece = super().release(new_text[:index], final=True)
                self.found = self.found or ""
                return piece
            else:
                self._indent = 0 if character == "\n" else None
        return super().release(new_text, final=final)
