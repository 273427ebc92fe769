"""Reads the tokenizer and the chat templates in a GGUF file's metadata."""

from functools import cached_property
from typing import Any

from gguf.constants import TokenType

from outrider.checkpoints.gguf.metadata import STRING_LENGTH, Metadata, Strings
from outrider.checkpoints.gguf.pieces import UNIGRAM, WORD_PIECE, read_unigram, read_word_pieces
from outrider.checkpoints.vocabulary import Pieces, Vocabulary

_SENTENCEPIECE, _BYTE_LEVEL, _MERGED_PIECES = "llama", "gpt2", "gemma4"  # values of tokenizer.ggml.model
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# The tokens for filling in the middle, by their keys. Older files have the role's own name as the key.
_FIM_ROLES = {
    "fim_pre": "prefix",
    "fim_suf": "suffix",
    "fim_mid": "middle",
    "fim_rep": "fim_repo",
    "fim_sep": "fim_file",
}
_ADDED = (TokenType.CONTROL.value, TokenType.UNKNOWN.value, TokenType.USER_DEFINED.value)


class GgufTokenizer:
    """The tokenizer that a file describes. Its tokens are decoded on first use."""

    def __init__(self, metadata: Metadata, *, is_encoders: bool = False) -> None:
        self._is_encoders = is_encoders
        self._metadata, self._ggml = metadata, metadata.section("ggml")
        self.exists = self._ggml.text("model", "none") not in ("none", "no_vocab")

    def end_ids(self) -> list[int]:
        keys = ("eos_token_id", "eot_token_id", "eom_token_id")
        others = self._ids("eos_token_ids")  # Ollama keeps generation_config.json's list
        return [self._ggml.count(key, least=0, most=1 << 32) for key in keys if key in self._ggml] + others

    def suppressed_ids(self) -> list[int]:
        return self._ids("suppress_tokens")

    def has_token(self, token: str) -> bool:
        tokens, spelling = self._ggml.get("tokens"), token.encode()
        return isinstance(tokens, Strings) and STRING_LENGTH.pack(len(spelling)) + spelling in tokens.data

    def settings(self) -> dict[str, Any]:
        """The chat templates and special tokens, as tokenizer_config.json would have them."""
        keys = [key for key in self._metadata.names if key.partition(".")[0] == "chat_template"]
        templates = {key.partition(".")[2] or "default": self._metadata.text(key) for key in keys}
        ids = {role: self._id(name) if self.exists else None for role, name in _ROLES.items()}
        for key, role in _FIM_ROLES.items() if self.exists else ():
            if (token := self._id(key, self._id(role))) is not None:
                ids[f"{role}_token"] = token
        return {"chat_template": templates} | {role: None if i is None else self._tokens[i] for role, i in ids.items()}

    def pieces(self) -> Pieces | None:
        """The tokenizer, if it is an encoder's, and of a kind that only those have."""
        read = {WORD_PIECE: read_word_pieces, UNIGRAM: read_unigram}.get(self._ggml.text("model", "none"))
        return read(self._ggml, self._tokens, self._kinds()) if read and self._is_encoders else None

    def vocabulary(self) -> Vocabulary:
        ggml, tokens = self._ggml, self._tokens
        model = ggml.text("model", among=(_BYTE_LEVEL, _SENTENCEPIECE, _MERGED_PIECES))
        if model == _SENTENCEPIECE and ggml.get("pre") == _MERGED_PIECES:  # Ollama's name for that kind
            model = _MERGED_PIECES
        is_sentencepiece = model == _SENTENCEPIECE
        for key in ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents", "dna_auto_tags"):
            ggml.require(key, False)
        ggml.require("metaspace.prepend_scheme", "never")
        kinds = self._kinds()
        unused, plain = TokenType.UNUSED.value, TokenType.USER_DEFINED.value
        scores = ggml.numbers("scores", len(tokens)) if is_sentencepiece else None
        return Vocabulary(
            ids={token: i for i, token in enumerate(tokens) if kinds[i] != unused and token},
            added={tokens[i]: kind != plain for i, kind in enumerate(kinds) if kind in _ADDED and tokens[i]},
            splitter=ggml.text("pre", "default") if model == _BYTE_LEVEL else None,
            merges=None if is_sentencepiece else ggml.strings("merges"),
            scores=scores,
            # llama.cpp's defaults for these ids
            bos_id=self._id("bos", 1 if is_sentencepiece else None),
            eos_id=self._id("eos", 2 if is_sentencepiece else None),
            # Early files with merged pieces deny a first token that their models need.
            add_bos=ggml.flag("add_bos_token", False) if "add_bos_token" in ggml and model != _MERGED_PIECES else None,
            add_eos=ggml.flag("add_eos_token", False),
            add_space=is_sentencepiece and ggml.flag("add_space_prefix", True),
            composes=ggml.flag("normalizer.nfc", False),
        )

    @cached_property
    def _tokens(self) -> list[str]:
        return self._ggml.strings("tokens")

    def _kinds(self) -> list[int]:
        count = len(self._tokens)
        return self._ggml.numbers("token_type", count) if "token_type" in self._ggml else [1] * count

    def _ids(self, key: str) -> list[int]:
        ids = self._ggml.get(key, [])
        if not isinstance(ids, list) or any(type(token) is not int for token in ids):
            raise self._ggml.bad(key, "a list of token ids")
        return ids

    def _id(self, name: str, default: int | None = None) -> int | None:
        """The id of a special token. Converters write one beyond the vocabulary for none."""
        if f"{name}_token_id" not in self._ggml:
            return default
        token_id = self._ggml.count(f"{name}_token_id", least=-1, most=1 << 32)
        return token_id if 0 <= token_id < len(self._tokens) else None
