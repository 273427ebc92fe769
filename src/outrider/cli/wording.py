"""Puts the engine's messages in the command line's terms: `max_context=64` becomes `--max-context 64`."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from importlib import metadata

from outrider.checks import Options
from outrider.cli.flags import flag_name
from outrider.errors import OptionError, OutriderError, RequestError
from outrider.options import EngineOptions
from outrider.sampling import SamplingParams
from outrider.server.options import ServerOptions
from outrider.training.options import TrainingOptions

_ALL_OPTIONS = EngineOptions, SamplingParams, ServerOptions, TrainingOptions
# A repr, which may have been cut short of its closing quote. The apostrophe of "model's" opens nothing.
_QUOTED = r"""(?<!\w)(?:'(?:\\.|[^'\\])*'?|"(?:\\.|[^"\\])*"?)"""


def installed_version() -> str:
    try:
        return metadata.version("outrider")
    except metadata.PackageNotFoundError:
        return "(from source, not installed)"


def explain(error: OutriderError, typed: Iterable[str] = (), groups: Sequence[type[Options]] = _ALL_OPTIONS) -> str:
    """An error's message, with flags for the fields of `groups`. Paths, quotes and `typed` arguments stay."""
    if not isinstance(error, OptionError | RequestError):  # a checkpoint's config has keys of the same names
        return str(error)
    fields = [field.name for group in groups for field in dataclasses.fields(group)]
    any_name = "|".join(fields)
    compound_name = "|".join(name for name in fields if "_" in name)  # "memory" and "stop" are also plain words
    values = {text.partition("=")[2] if text.startswith("--") else text for text in typed}
    kept = [re.escape(text) for text in sorted(values, key=len, reverse=True) if re.search(any_name, text)]
    kept = [text for text in kept if text not in fields or "_" in text]
    pattern = "|".join(
        [
            *kept,
            _QUOTED,
            rf"(?<![^\s(])(?P<off>{any_name})=False\b",
            rf"(?<![^\s(])(?P<assigned>{any_name})=(?=\w)",
            rf"^(?P<subject>{any_name})(?= must )",
            rf"(?<![^\s(])(?P<named>{compound_name})(?=\[|[.,;:)]*(?:\s|$))",
        ]
    )

    def rename(match: re.Match[str]) -> str:
        if match.lastgroup is None:
            return match[0]
        if match.lastgroup == "off":
            return flag_name(f"no_{match['off']}")
        return flag_name(match[match.lastgroup]) + " " * (match.lastgroup == "assigned")

    return re.sub(pattern, rename, str(error))
