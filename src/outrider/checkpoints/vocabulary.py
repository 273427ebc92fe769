"""A tokenizer, as files other than tokenizer.json describe one."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Vocabulary:
    """The tokens and rules of a BPE tokenizer.

    Without `merges`, any two tokens that make a third are merged: the highest score first, or the lowest id.
    """

    ids: dict[str, int]  # byte-level tokens are spelled in `byte_alphabet`
    added: Mapping[str, bool]  # the tokens that are matched before all else, and whether each is special
    splitter: str | None  # llama.cpp's name for the rule that cuts byte-level text into words; None is SentencePiece
    merges: Sequence[str] | None = None  # two tokens each, with a space between
    scores: Sequence[float] | None = None  # by id
    bos_id: int | None = None
    eos_id: int | None = None
    add_bos: bool | None = False  # None leaves it to the custom of the splitter
    add_eos: bool = False
    add_space: bool = False
    composes: bool = False  # Unicode's NFC
    strips_after: Collection[str] = ()  # the added tokens that take in the white space after them


@dataclass(frozen=True, repr=False)
class Pieces:
    """An encoder's tokenizer, which puts `bos_id` and `eos_id` around a text: WordPiece or, with scores, Unigram."""

    tokens: Sequence[str]  # by id. In WordPiece, ## begins one that goes on with a word
    added: Mapping[str, bool]  # as a `Vocabulary`'s
    unk_id: int
    bos_id: int
    eos_id: int
    # Of WordPiece:
    lowercases: bool = False
    strips_accents: bool = False
    # Of Unigram:
    scores: Sequence[float] | None = None
    charsmap: bytes = b""  # SentencePiece's rules of normalisation
    add_space: bool = True
    trims_spaces: bool = False


def byte_alphabet() -> dict[str, int]:
    """The byte of each letter in byte-level BPE: visible Latin-1 is itself, and the rest follow from U+0100."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = sorted(set(range(256)).difference(visible))
    return {chr(byte): byte for byte in visible} | {chr(0x100 + i): byte for i, byte in enumerate(hidden)}
