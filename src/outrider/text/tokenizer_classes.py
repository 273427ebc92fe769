"""The tokenizer classes whose rules override tokenizer.json.

For these classes transformers takes the vocabulary, the merges and the post-processor from the file, and sets
the rest itself. We do the same, to give the same ids. Every other tokenizer is used as it is stored.
"""

from collections.abc import Mapping
from enum import Enum
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from outrider.checkpoints import Checkpoint


class TokenizerClass(Enum):
    GPT2 = "GPT2Tokenizer"
    LLAMA = "LlamaTokenizer"
    QWEN2 = "Qwen2Tokenizer"
    QWEN3_5 = "Qwen3_5Tokenizer"


def find_class(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> TokenizerClass | None:
    """The class that AutoTokenizer picks, given tokenizer_config.json; None for a tokenizer used as stored."""
    defaults = checkpoint.text_defaults
    declared = (
        defaults.forced_tokenizer_class
        or settings.get("tokenizer_class")
        or checkpoint.config.get("tokenizer_class")
        or defaults.tokenizer_class
    )
    found = next((kind for kind in TokenizerClass if declared in (kind.value, f"{kind.value}Fast")), None)
    if found is TokenizerClass.LLAMA and '"ByteLevel"' in (checkpoint.read_text("tokenizer.json") or ""):
        return None  # a byte-level tokenizer under the wrong name
    return found


def default_tokens(kind: TokenizerClass | None) -> dict[str, str]:
    """The special tokens of a class, where the checkpoint names none."""
    match kind:
        case TokenizerClass.LLAMA:
            return {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
        case TokenizerClass.GPT2:
            return dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
        case TokenizerClass.QWEN2 | TokenizerClass.QWEN3_5:
            return dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>")
        case None:
            return {}


def apply_class(backend: tokenizers.Tokenizer, kind: TokenizerClass | None, settings: Mapping[str, Any]) -> None:
    """Replaces the stored rules for splitting and joining text with those of the class."""
    model = backend.model
    if kind is None or not isinstance(model, models.BPE):
        return
    model.dropout = None
    model.unk_token = None
    model.ignore_merges = False
    model.byte_fallback = kind is TokenizerClass.LLAMA
    prefix_space = settings.get("add_prefix_space")
    match kind:
        case TokenizerClass.LLAMA:
            _use_sentencepiece(backend, prefix_space is None or bool(prefix_space), bool(settings.get("legacy")))
        case TokenizerClass.GPT2:
            backend.normalizer = None
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
            backend.decoder = decoders.ByteLevel()
        case TokenizerClass.QWEN2:
            _use_qwen(backend, r"\p{L}", bool(prefix_space))
        case TokenizerClass.QWEN3_5:
            _use_qwen(backend, r"\p{L}\p{M}", bool(prefix_space))  # combining marks belong to their word


def _use_sentencepiece(backend: tokenizers.Tokenizer, prefix_space: bool, legacy: bool) -> None:
    # A legacy tokenizer also puts a space after each special token.
    scheme = "never" if not prefix_space else "always" if legacy else "first"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace("▁", prepend_scheme=scheme, split=False)
    strip = decoders.Strip(" ", left=int(prefix_space))
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), strip])


def _use_qwen(backend: tokenizers.Tokenizer, letters: str, prefix_space: bool) -> None:
    pieces = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+",
        r"\p{N}",
        rf" ?[^\s{letters}\p{{N}}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    )
    split = pre_tokenizers.Split(tokenizers.Regex("|".join(pieces)), behavior="isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=False)
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    backend.decoder = decoders.ByteLevel()
