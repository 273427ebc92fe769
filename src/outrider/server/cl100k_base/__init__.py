"""Turns the token ids of OpenAI's embedding models back into text. LangChain sends those in place of its texts.

`vocabulary.gz` is OpenAI's cl100k_base.tiktoken, unchanged but compressed. LICENSE has tiktoken's terms, which
its maintainer says cover the file: https://github.com/openai/tiktoken/issues/92
"""

import base64
import functools
import gzip
from collections.abc import Sequence
from importlib import resources

_SPECIAL_TOKENS = {
    100257: b"<|endoftext|>",
    100258: b"<|fim_prefix|>",
    100259: b"<|fim_middle|>",
    100260: b"<|fim_suffix|>",
    100276: b"<|endofprompt|>",
}


def decode(token_ids: Sequence[int]) -> str:
    """The text, or a KeyError with the first unknown id. A client may have cut the ids in mid-character."""
    return b"".join(map(_tokens().__getitem__, token_ids)).decode(errors="replace")


@functools.cache
def _tokens() -> dict[int, bytes]:
    lines = gzip.decompress(resources.files(__name__).joinpath("vocabulary.gz").read_bytes()).splitlines()
    return {int(rank): base64.b64decode(token) for token, rank in map(bytes.split, lines)} | _SPECIAL_TOKENS
