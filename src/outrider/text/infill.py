"""Fill-in-the-middle (FIM): the prompt that asks a model for the code between a prefix and a suffix."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, Self

from outrider.text.control_tokens import ControlTokens
from outrider.text.overflow import TooManyTokens, long_beginning
from outrider.text.prompt import Prompt
from outrider.text.tokenizer import Tokenizer, check_text


class _Tags(NamedTuple):
    prefix: str
    suffix: str
    middle: str


_MISTRAL = _Tags("[PREFIX]", "[SUFFIX]", "[MIDDLE]")  # its suffix comes first, and the last tag is never written
_KNOWN_TAGS = (
    _Tags("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    _Tags("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    _Tags("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Tags("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek
    _Tags("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    _Tags("<PRE>", "<SUF>", "<MID>"),
    _Tags("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Tags("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon
    _MISTRAL,
)
_REPO_TAGS, _FILE_TAGS = ("<|repo_name|>", "<|fim_repo|>", "<reponame>", "<fim-repo>", "<REPO>"), ("<|file_sep|>",)
_END_TAGS = (
    *("<|endoftext|>", "<|end_of_text|>", "<\uff5cend▁of▁sentence\uff5c>", "▁<EOT>", "<EOT>", "<|EOT|>"),
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|file_separator|>", "<file_sep>", "<repo_name>", "<filename>"),
)
# As llama.cpp has them, so that an editor gets the same prompt from both.
_REPO_NAME, _OWN_NAME, _BETWEEN_FILES = "myproject\n", "filename\n", "\n\n--- snippet ---\n\n"


class _Code(NamedTuple):
    """The token ids of a prompt's code."""

    files: list[int]
    prefix: list[int]
    suffix: list[int]
    num_line_tokens: int = 0  # the last of the prefix
    is_trimmed: bool = False


class SourceFile(NamedTuple):
    """Code from elsewhere in a project."""

    name: str
    text: str


@dataclass(frozen=True)
class Infill:
    """A gap in a file, for a model to fill."""

    prefix: str
    suffix: str
    _: KW_ONLY
    line: str = ""  # the cursor's line so far, which follows the prefix
    files: Sequence[SourceFile] | None = None  # the most useful last. With None, the prompt names no project
    least_indent: int = 0  # the output ends at a later line that is indented less
    room: int | None = None  # if given, code far from the gap is left out to make room for this much output


def has_fim_tokens(has_token: Callable[[str], bool], settings: Mapping[str, Any]) -> bool:
    """Whether `FimFormat.find` would find a format, for a caller that has built no tokenizer."""
    named = [settings.get(f"{role}_token") for role in _Tags._fields]
    return any(all(type(tag) is str and has_token(tag) for tag in tags) for tags in (named, *_KNOWN_TAGS))


class FimFormat:
    """One model's FIM tokens, and the prompts that are made with them. The code in those stays text."""

    def __init__(self, tokenizer: Tokenizer, ids: Mapping[str, int], tags: _Tags, repo: str, file: str) -> None:
        self._prefix, self._suffix, self._middle = (ids[tag] for tag in tags)
        self._repo, self._file, self._is_suffix_first = ids.get(repo), ids.get(file), tags.prefix == _MISTRAL.prefix
        [self._opening, _], _ = tokenizer.frame(1)
        own = {tag: ids[tag] for tag in (*tags, repo, file, *_END_TAGS) if tag in ids}
        self._controls = ControlTokens(tokenizer, also={tag.lstrip("▁") for tag in own})
        self._end_tokens = frozenset(own.values())

    @classmethod
    def find(cls, tokenizer: Tokenizer, settings: Mapping[str, Any], vocab_size: int) -> Self | None:
        """By the tokens that the tokenizer's `settings` name, or else by their usual spellings."""
        ids = {token: i for token, i in tokenizer.vocabulary().items() if i < vocab_size}

        def named(role: str, *usual: str) -> str:
            return next((tag for tag in (settings.get(f"{role}_token"), *usual) if type(tag) is str and tag in ids), "")

        for tags in (_Tags(*map(named, _Tags._fields)), *_KNOWN_TAGS):
            if all(tag in ids for tag in tags):
                return cls(tokenizer, ids, tags, named("fim_repo", *_REPO_TAGS), named("fim_file", *_FILE_TAGS))
        return None

    def prompt(self, infill: Infill, most_tokens: int | None = None) -> Prompt:
        """It raises `TooManyTokens` if it gives up on a huge text, past `most_tokens`."""
        for text in (
            infill.prefix,
            infill.suffix,
            infill.line,
            *(text for file in infill.files or () for text in file),
        ):
            check_text(text)
        if infill.room is not None and most_tokens is not None:
            return self._join(infill, self._trim(infill, most_tokens - min(max(infill.room, 1), most_tokens // 2)))
        files: list[int] = []
        for file in infill.files or ():
            files += self._file_start(file, most_tokens) + self._encode(file.text, most_tokens)
            if most_tokens is not None and len(files) > most_tokens:
                raise TooManyTokens(most_tokens)
        prefix = self._encode(infill.prefix, most_tokens, opens_text=True)
        line = self._encode(infill.line, most_tokens, opens_text=not prefix)
        return self._join(infill, _Code(files, prefix + line, self._encode(infill.suffix, most_tokens), len(line)))

    def _trim(self, infill: Infill, most_tokens: int) -> _Code:
        """The gap's own file comes first, with three parts before the gap to one after. Others fit whole, or not."""
        left = max(most_tokens - len(self._join(infill, _Code([], [], [])).token_ids), 0)
        prefix = self._encode(self._ending(infill.prefix, left), opens_text=True)
        line = self._encode(self._ending(infill.line, left), opens_text=not prefix)
        prefix, suffix = prefix + line, self._encode(self._controls.tokenizer.beginning(infill.suffix, left))
        is_trimmed = len(prefix) + len(suffix) > left
        suffix = suffix[: max(left // 4, left - len(prefix))]
        prefix = prefix[max(len(prefix) + len(suffix) - left, 0) :]
        left -= len(prefix) + len(suffix)
        files: list[int] = []
        for file in reversed(infill.files or ()):
            shortened = SourceFile(*(self._controls.tokenizer.beginning(text, left) for text in file))
            token_ids = self._file_start(shortened) + self._encode(shortened.text)
            if len(files) + len(token_ids) > left:
                is_trimmed = True
                break
            files[:0] = token_ids
        return _Code(files, prefix, suffix, min(len(line), len(prefix)), is_trimmed)

    def _join(self, infill: Infill, code: _Code) -> Prompt:
        """An editor's next prompt is likely to differ only after the other files, or in the cursor's line."""
        has_project, after = infill.files is not None, [self._suffix, *code.suffix]
        token_ids = [*self._opening, *self._heading(self._repo, _REPO_NAME) * has_project, *code.files]
        files_end = len(token_ids)
        token_ids += self._heading(self._file, _OWN_NAME) * has_project + after * self._is_suffix_first
        token_ids += [self._prefix, *code.prefix]
        boundaries = (files_end,) * bool(code.files) + (len(token_ids) - code.num_line_tokens - 1,)
        token_ids += [*after, self._middle] * (not self._is_suffix_first)
        return Prompt(
            token_ids,
            find_boundaries=lambda: boundaries,
            end_tokens=self._end_tokens,
            least_indent=infill.least_indent,
            is_trimmed=code.is_trimmed,
        )

    def _file_start(self, file: SourceFile, most_tokens: int | None = None) -> list[int]:
        return self._heading(self._file, file.name + "\n", most_tokens) or self._encode(_BETWEEN_FILES)

    def _heading(self, tag: int | None, text: str, most_tokens: int | None = None) -> list[int]:
        return [] if tag is None else [tag, *self._encode(text, most_tokens)]

    def _ending(self, text: str, most_tokens: int) -> str:
        """The text, or an end of it that has more than this many tokens."""
        return long_beginning(text[::-1], most_tokens, lambda end: len(self._encode(end[::-1])))[::-1]

    def _encode(self, text: str, most_tokens: int | None = None, *, opens_text: bool = False) -> list[int]:
        """SentencePiece puts a space before a text. Only a file's beginning may have that."""
        return self._controls.encode(self._controls.escape(text), most_tokens, continues=not opens_text) if text else []
