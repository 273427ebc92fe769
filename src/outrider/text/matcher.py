"""A compiled grammar, and the matchers that follow single outputs through it.

llguidance builds its lexer as it goes, within a budget, and all copies of a matcher share that lexer. What a copy can
still afford therefore depends on what the others have read. So each output's masks come from a compilation of its own.
"""

import re
import time
from collections.abc import Sequence
from functools import cached_property
from weakref import WeakSet

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from outrider.checks import shown
from outrider.errors import RequestError

_LONGEST_FORCED_BYTES = 8 << 10  # they are tokenised again for each token, on the engine's thread
_QUICK_SECONDS = 0.02  # a compilation that the engine's thread can afford, as one mask may take as long
_MOST_COMPILED_AHEAD = 256  # each may take megabytes
_NOISE = re.compile(
    r"^ *\d* \| .*|^ *\^+$|at \d+\(\d+\): |failed to compile JSON schema: |<non-verbose/>|while processing \S+",
    re.MULTILINE,
)
_BAD_PATTERN = re.compile(r"regex parse error:\n    (.*)\n.*\nerror: (.*)")
_PLAINER = {
    "NoExtensionBias": "no text fits it",
    "Enable 'coerce_one_of' option to approximate": "Replace",
    "lexer error: too many expressions constructed": "it is too costly, as repeats within repeats can be",
}
_LIMITS = LLParserLimits(verbose_errors=False, max_items_in_row=8192)  # an optional property takes four items


class Grammar:
    """A Lark grammar that has been compiled once, to find its `fault`, if any. Requests may share it.

    That compilation lives on as the `scout`, whose copies check drafts. If they wear it out, only speed is lost.
    """

    def __init__(self, vocabulary: LLTokenizer, source: str) -> None:
        self._vocabulary, self._source = vocabulary, source
        began = time.thread_time()
        self.scout, self.fault = self.compile()
        self._is_quick = time.thread_time() - began < _QUICK_SECONDS
        self._compiled_ahead: WeakSet[Matcher] = WeakSet()
        self.is_scout_worn = False

    def compile(self) -> tuple[LLMatcher, str | None]:
        """A matcher that shares nothing, and its fault."""
        matcher = LLMatcher(self._vocabulary, LLMatcher.grammar_from_lark(self._source), log_level=0, limits=_LIMITS)
        return matcher, _next_mask(matcher)[1]  # some faults show only in a mask

    def matcher(self) -> "Matcher":
        """A matcher for one output. A slow grammar compiles now, and a quick one when the output begins."""
        if self.is_scout_worn:
            self.scout, self.is_scout_worn = self.compile()[0], False
        if self._is_quick or len(self._compiled_ahead) >= _MOST_COMPILED_AHEAD:
            return Matcher(self)
        matcher = Matcher(self, self.compile()[0])
        self._compiled_ahead.add(matcher)
        return matcher


class Matcher:
    """One output's place in a grammar. Its masks, and whether it fails, depend on that output's tokens alone."""

    def __init__(self, grammar: Grammar, compiled: LLMatcher | None = None) -> None:
        self._grammar, self._scout = grammar, grammar.scout.deep_copy()
        self._unscouted: list[int] = []
        if compiled is not None:
            self._own = compiled

    @cached_property
    def _own(self) -> LLMatcher:
        return self._grammar.compile()[0]

    def mask(self) -> bytes:
        mask, fault = _next_mask(self._own)
        if fault:
            raise RequestError(f"Cannot enforce the answer's grammar any further: {fault}.")
        return mask

    def advance(self, token: int) -> None:
        self._own.consume_token(token)  # a fault shows in the next mask
        self._unscouted.append(token)

    def forced(self) -> list[int]:
        """The tokens that must come next. The next mask starts with this same work, so it spends no extra budget."""
        return self._own.compute_ff_tokens()

    def count_allowed(self, drafts: Sequence[int]) -> int:
        """How many of the drafts may come next. A scout that is worn out lets all pass."""
        tokens, self._unscouted = self._unscouted, []
        if self._scout.is_error():
            return len(drafts)
        if tokens and not self._scout.consume_tokens(tokens):
            self._grammar.is_scout_worn = True
            return len(drafts)
        return self._scout.validate_tokens(list(drafts))


def explain(error: str) -> str:
    """An error of llguidance as one sentence. Its own are laid out for a terminal, and quote our grammar."""
    if found := _BAD_PATTERN.search(error):
        return f"the pattern {shown(found[1])} is invalid ({found[2]})"
    if "<backtrace>" in error:
        return "it is too large or too complex for llguidance"
    fault = " ".join(_NOISE.sub("", error).split())
    for words, plainer in _PLAINER.items():
        fault = fault.replace(words, plainer)
    return (fault if len(fault) < 400 else f"{fault[:200]} ... {fault[-200:]}").rstrip(".")


def _next_mask(matcher: LLMatcher) -> tuple[bytes, str | None]:
    """The mask, and the fault that makes it void."""
    mask = matcher.compute_bitmask()  # first: it finds the forced bytes too, and only it releases the GIL
    if len(matcher.compute_ff_bytes()) > _LONGEST_FORCED_BYTES:
        return mask, f"it dictates more than {_LONGEST_FORCED_BYTES:,} bytes in a row"
    return mask, explain(matcher.get_error()) if matcher.is_error() else None
