"""Text to token ids and back."""

import re
from collections.abc import Iterable, Mapping
from typing import Self

import tokenizers

from outrider.checkpoints import Checkpoint
from outrider.checkpoints.vocabulary import Pieces
from outrider.errors import CheckpointError, RequestError
from outrider.text.overflow import check_beginning, long_beginning
from outrider.text.token_bytes import TokenBytes
from outrider.text.tokenizer_classes import apply_class
from outrider.text.tokenizer_config import TokenizerConfig
from outrider.text.tokenizer_pieces import build_piece_backend
from outrider.text.tokenizer_vocabulary import build_backend

# Gemma 3 lists white space and HTML among its added tokens. They are no tags of a chat, so a grammar must allow them.
_HTML = "table caption thead tbody tfoot tr th td h[1-6] blockquote strong em b i u sub sup code"
_HTML += " a html body img span ul li div iframe footer"
_ORDINARY = re.compile(rf"[\s▁]+|</?(?:{'|'.join(_HTML.split())})>")


class Tokenizer:
    """A model's tokenizer, for any thread. It gives AutoTokenizer's ids or, for a GGUF file, llama.cpp's."""

    def __init__(self, backend: tokenizers.Tokenizer, eos_token: str | None = None) -> None:
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self.size: int = max(backend.get_vocab().values(), default=-1) + 1  # the ids may have gaps
        self.eos_token_id: int | None = None if eos_token is None else backend.token_to_id(eos_token)
        self.special_tokens: Mapping[str, int] = {token.content: i for i, token in added.items() if token.special}
        self.added_token_ids = sorted(i for i, t in added.items() if t.special or not _ORDINARY.fullmatch(t.content))
        self.token_bytes = TokenBytes(backend, self.size)
        normalizer = b"" if backend.normalizer is None else backend.normalizer.__getstate__()
        self._drops_spaces = b'"Strip"' in normalizer or any(token.lstrip or token.rstrip for token in added.values())

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> Self:
        vocabulary = checkpoint.read_vocabulary()
        if isinstance(vocabulary, Pieces):
            return cls(build_piece_backend(vocabulary, checkpoint.name), vocabulary.tokens[vocabulary.eos_id])
        if vocabulary is not None:
            built = build_backend(vocabulary, checkpoint.name)
            return cls(built, None if vocabulary.eos_id is None else built.id_to_token(vocabulary.eos_id))
        text = checkpoint.read_text("tokenizer.json")
        if text is None:
            raise CheckpointError(f"{checkpoint.name} has no tokenizer.json, so it can run only on token ids.")
        try:
            backend = tokenizers.Tokenizer.from_str(text)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # the library raises a bare Exception, or a Rust panic, which is not even that
            raise CheckpointError(f"{checkpoint.folder / 'tokenizer.json'} is damaged: {error}.") from None
        config = TokenizerConfig.load(checkpoint)
        # Left over from training, these would cut or pad a prompt without a word.
        backend.no_truncation()
        backend.no_padding()
        apply_class(backend, config.kind, config.settings)
        _add_tokens(backend, config)
        # add_bos_token is ignored, as in transformers: the post-processor in tokenizer.json decides.
        backend.encode_special_tokens = bool(config.settings.get("split_special_tokens"))
        eos = config.named_tokens.get("eos_token")
        return cls(backend, None if eos is None else eos.content)

    def vocabulary(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    def encode(self, text: str, *, add_special_tokens: bool = True, most_tokens: int | None = None) -> list[int]:
        """A text's token ids. A rendered chat has its special tokens, so it needs `add_special_tokens=False`.

        A large text whose beginning has over `most_tokens` raises `TooManyTokens`. The caller checks the others.
        """
        check_text(text)
        if most_tokens is not None:
            check_beginning(text, most_tokens, self._count)
        # The batch form releases the GIL, so a long prompt does not stall other requests.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def beginning(self, text: str, most_tokens: int) -> str:
        """The text, or of a large one, a part that is enough for its first `most_tokens` and more."""
        return long_beginning(text, most_tokens, self._count)

    def encode_beginnings(self, texts: Iterable[str], most_tokens: int) -> list[list[int]]:
        """The ids of each checked text's `beginning`, with no special tokens added."""
        beginnings = [self.beginning(text, most_tokens) for text in texts]
        return [encoding.ids for encoding in self._backend.encode_batch_fast(beginnings, add_special_tokens=False)]

    def frame(self, count: int) -> tuple[list[list[int]], bool]:
        """The special tokens before, between and after one text or two, and whether the last has a type of its own."""
        encoding = self._backend.encode("a", "a" if count == 2 else None)
        parts: list[list[int]] = [[] for _ in range(count + 1)]
        passed = 0
        for token, text in zip(encoding.ids, encoding.sequence_ids, strict=True):
            if text is None:
                parts[passed].append(token)
            else:
                passed = text + 1
        return parts, any(encoding.type_ids)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of ids. Special tokens are kept, an id of no token gives nothing, and bad bytes give U+FFFD."""
        pieces: list[bytes] = []
        for token_id in ids:
            piece = self.token_bytes.get(token_id, opens_text=not pieces)
            if piece is not None:
                pieces.append(piece)
        return b"".join(pieces).decode(errors="replace")

    def _count(self, beginning: str) -> int:
        """The tokens of a text's beginning, without the spaces at its end if what follows might swallow them."""
        text = beginning.rstrip() if self._drops_spaces else beginning
        return len(self._backend.encode_batch_fast([text], add_special_tokens=False)[0])


def check_text(text: object) -> str:
    if not isinstance(text, str):
        raise RequestError(f"Text to tokenize must be a string, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The text is not valid Unicode: it has the lone surrogate U+{ord(text[error.start]):04X} "
            f"at index {error.start}."
        ) from None
    return text


def _add_tokens(backend: tokenizers.Tokenizer, config: TokenizerConfig) -> None:
    """Adds the tokens that only the config names."""
    stored = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    listed = {token.content: token for token in config.added_tokens}
    # Where both files describe a token, the config wins; the older added_tokens.json only fills gaps.
    tokens = stored | listed if "added_tokens_decoder" in config.settings else listed | stored
    for token in (*config.named_tokens.values(), *config.extra_tokens):
        tokens.setdefault(token.content, token)
    backend.add_tokens(list(tokens.values()))
