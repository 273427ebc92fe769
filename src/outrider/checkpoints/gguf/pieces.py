"""Reads an encoder's tokenizer from a GGUF file's metadata. The defaults are llama.cpp's."""

from collections.abc import Sequence

from gguf.constants import TokenType

from outrider.checkpoints.gguf.metadata import Metadata
from outrider.checkpoints.vocabulary import Pieces

WORD_PIECE, UNIGRAM = "bert", "t5"  # values of tokenizer.ggml.model
_WORD_START = "▁"  # the converter's mark, in place of WordPiece's ## on all other tokens
_SPECIAL = (TokenType.CONTROL.value, TokenType.UNKNOWN.value)


def read_word_pieces(ggml: Metadata, stored: Sequence[str], kinds: Sequence[int]) -> Pieces:
    """Older files give [CLS] and the like no type of their own, and name it only as cls_token_id."""
    first = "bos" if "bos_token_id" in ggml else "cls"
    ids = [_id(ggml, name, usual, stored) for name, usual in (("unknown", 100), (first, 101), ("seperator", 102))]
    named = {*ids, *(ggml.count(key, least=0) for key in ("padding_token_id", "mask_token_id") if key in ggml)}
    special = {i for i, kind in enumerate(kinds) if kind in _SPECIAL or i in named}

    def spelled(index: int, token: str) -> str:
        is_whole = index in special or (token.startswith("[") and token.endswith("]"))
        return token.removeprefix(_WORD_START) if is_whole or token.startswith(_WORD_START) else f"##{token}"

    tokens = [spelled(index, token) for index, token in enumerate(stored)]
    lowercases = ggml.flag("normalizer.lowercase", True)
    strips_accents = ggml.flag("normalizer.strip_accents", lowercases)
    added = _added(tokens, kinds) | {tokens[index]: True for index in special}
    return Pieces(tokens, added, ids[0], ids[1], ids[2], lowercases=lowercases, strips_accents=strips_accents)


def read_unigram(ggml: Metadata, tokens: Sequence[str], kinds: Sequence[int]) -> Pieces:
    """As XLM-RoBERTa has it. Older files of that model do not ask for its first token."""
    charsmap = ggml.get("precompiled_charsmap", [])
    if not isinstance(charsmap, list) or any(type(byte) is not int for byte in charsmap):
        raise ggml.bad("precompiled_charsmap", "a list of bytes")
    return Pieces(
        tokens,
        _added(tokens, kinds),
        unk_id=_id(ggml, "unknown", 2, tokens),
        bos_id=_id(ggml, "bos", None, tokens),
        eos_id=_id(ggml, "eos", 1, tokens),
        scores=ggml.numbers("scores", len(tokens)),
        charsmap=bytes(byte & 255 for byte in charsmap),
        add_space=ggml.flag("add_space_prefix", False),
        trims_spaces=ggml.flag("remove_extra_whitespaces", False),
    )


def _added(tokens: Sequence[str], kinds: Sequence[int]) -> dict[str, bool]:
    added = (*_SPECIAL, TokenType.USER_DEFINED.value)
    return {token: kind in _SPECIAL for token, kind in zip(tokens, kinds, strict=True) if kind in added and token}


def _id(ggml: Metadata, name: str, default: int | None, tokens: Sequence[str]) -> int:
    return ggml.count(f"{name}_token_id", default, least=0, most=len(tokens) - 1)
