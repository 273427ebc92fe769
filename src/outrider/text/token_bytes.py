"""The bytes that each token adds to a text. Whole and streamed decoding both rest on this, so they agree."""

import re

import tokenizers

from outrider.checkpoints.vocabulary import byte_alphabet

_FALLBACK_BYTE = re.compile(r"<0x([89A-Fa-f][0-9A-Fa-f])>")  # those that are not a character on their own


class TokenBytes:
    """The bytes of each token, worked out on first use: a table of a whole vocabulary would slow every start."""

    def __init__(self, backend: tokenizers.Tokenizer, size: int) -> None:
        self._backend = backend
        self._size = size
        decoder = b"" if backend.decoder is None else backend.decoder.__getstate__()
        self._alphabet = byte_alphabet() if b'"ByteLevel"' in decoder else None
        self._byte_fallback = b'"ByteFallback"' in decoder
        self._known: dict[int, tuple[bytes, bytes]] = {}

    def get(self, token_id: int, *, opens_text: bool) -> bytes | None:
        """A token's bytes, or None for an id that names none. SentencePiece drops the space that opens a text."""
        forms = self._known.get(token_id)
        if forms is None:
            token = self._backend.id_to_token(token_id) if 0 <= token_id < self._size else None
            if token is None:
                return None
            forms = self._known[token_id] = self._work_out(token_id, token)
        return forms[0] if opens_text else forms[1]

    def table(self) -> list[bytes]:
        """Every token's bytes in mid-text. They are not kept."""
        names = map(self._backend.id_to_token, range(self._size))
        return [b"" if name is None else self._work_out(i, name)[1] for i, name in enumerate(names)]

    def _work_out(self, token_id: int, token: str) -> tuple[bytes, bytes]:
        """The token's bytes at the start of a text, and anywhere else."""
        if self._alphabet is not None:
            try:
                data = bytes(self._alphabet[character] for character in token)
            except KeyError:  # an added token, which is stored as plain text
                data = token.encode()
            return data, data
        if self._byte_fallback and (match := _FALLBACK_BYTE.fullmatch(token)):
            data = bytes.fromhex(match[1])
            return data, data
        once = self._backend.decode([token_id], skip_special_tokens=False)
        twice = self._backend.decode([token_id, token_id], skip_special_tokens=False)
        return once.encode(), twice[len(once) :].encode()
