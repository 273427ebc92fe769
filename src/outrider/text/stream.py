"""Turns one output's tokens into text as they come."""

import codecs
import re
from collections.abc import Sequence

from outrider.text.tokenizer import Tokenizer


class TextStream:
    """Never splits a character and never shows part of a stop string. A token's cost does not grow with the text.

    The output continues `prompt_ids`, so after a prompt its first token keeps a leading space.
    """

    def __init__(self, tokenizer: Tokenizer, *, stop: Sequence[str] = (), prompt_ids: Sequence[int] = ()) -> None:
        self.stop_string: str | None = None  # the one that ended the text
        self._token_bytes = tokenizer.token_bytes
        self._opens_text = len(prompt_ids) == 0
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = [string for string in ([stop] if isinstance(stop, str) else stop) if string]
        self._stop_opening = re.compile("|".join({re.escape(string[0]) for string in self._stops}))
        self._held = ""  # the longest end of the text that may yet grow into a stop string
        self._pieces: list[str] = []

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    @property
    def text(self) -> str:
        """Everything returned so far."""
        return "".join(self._pieces)

    def push(self, token_id: int) -> str:
        """The text that this token makes safe to show. Sets `stopped` if it completes a stop string."""
        data = self._token_bytes.get(token_id, opens_text=self._opens_text)
        if data is None:
            return ""
        self._opens_text = False
        return self._release(self._utf8.decode(data), final=False)

    def finish(self) -> str:
        """What was held back: the start of a stop string that never came, or U+FFFD for half a character."""
        return self._release(self._utf8.decode(b"", final=True), final=True)

    def _release(self, new_text: str, *, final: bool) -> str:
        if self.stopped:
            return ""
        piece = self._held + new_text
        self._held = ""
        if self._stops and self._stop_opening.search(piece):
            matches = [(index, string) for string in self._stops if (index := piece.find(string)) >= 0]
            if matches:
                start, self.stop_string = min(matches)
                piece = piece[:start]
            elif not final:
                safe = self._safe_length(piece)
                piece, self._held = piece[:safe], piece[safe:]
        self._pieces.append(piece)
        return piece

    def _safe_length(self, text: str) -> int:
        for opening in self._stop_opening.finditer(text):
            tail = text[opening.start() :]
            if any(string.startswith(tail) for string in self._stops):
                return opening.start()
        return len(text)
