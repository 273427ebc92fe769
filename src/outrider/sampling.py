"""How one request's tokens are chosen, and when it ends."""

import dataclasses
import logging
import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from outrider.checks import Options, flag, number, option, refuse, text, whole_number
from outrider.errors import OptionError

_FALLBACKS: Mapping[str, float] = {
    "temperature": 0.7,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}
_MOST = 2**31 - 1


def _stop_strings(name: str, value: Any) -> list[str]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, list | tuple) or not all(isinstance(string, str) and string for string in strings):
        raise refuse(name, "a list of strings that are not empty", value)
    return list(strings)


def _schema(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise refuse(name, "a JSON schema, as an object", value)
    return dict(value)


def _pattern(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise refuse(name, "a regular expression, as a string", value)
    return value


def _biases(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise refuse(name, "a mapping from token ids to numbers", value)
    biases = {}
    for key, bias in value.items():
        is_json_key = isinstance(key, str) and key.isdecimal() and len(key) <= 10
        token = whole_number(0, _MOST)(f"A token id in {name}", int(key) if is_json_key else key)
        biases[token] = number(-math.inf, 1e30)(f"{name}[{token}]", bias)
    return biases


@dataclass(frozen=True, kw_only=True)
class SamplingParams(Options, kind="sampling option"):
    """What is left unset comes from the checkpoint's generation_config.json, else temperature 0.7 and no filter."""

    max_tokens: int | None = option(None, whole_number(1), "By default, until the context is full.")
    temperature: float | None = option(None, number(0, 1e6), "0 is greedy.")
    top_k: int | None = option(None, whole_number(0, _MOST), "Keep the k likeliest tokens; 0 keeps all.")
    top_p: float | None = option(
        None, number(0, 1, above_least=True), "Keep the fewest likeliest tokens that have this much probability."
    )
    min_p: float | None = option(None, number(0, 1), "Drop tokens less likely than this share of the likeliest.")
    seed: int | None = option(None, whole_number(-(2**63), 2**64 - 1), "By default a new one, given in the result.")
    stop: Sequence[str] = option((), _stop_strings, "End before this text.")
    ignore_eos: bool = option(False, flag, "Go on past the model's end tokens.")
    presence_penalty: float | None = option(None, number(-100, 100), "Taken once from each token in the output.")
    frequency_penalty: float | None = option(None, number(-100, 100), "Taken for each time a token is in the output.")
    repetition_penalty: float | None = option(
        None, number(0, 100, above_least=True), "Divides the logit of each token in the prompt or output."
    )
    logit_bias: Mapping[int, float] | None = option(None, _biases, "Added to the logits of these token ids.")
    logprobs: int | None = option(
        None, whole_number(0, _MOST), "Report each token's logprob, and those of this many likeliest tokens."
    )
    json_schema: Mapping[str, Any] | None = option(None, _schema, "The answer is JSON that fits this schema.")
    regex: str | None = option(None, _pattern, "The whole answer matches this regular expression.")
    max_reasoning_tokens: int | None = option(None, whole_number(0), "Close the think block after this many tokens.")
    cache_salt: str | None = option(None, text, "Requests share cached prefixes only if their salts are equal.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.json_schema is not None and self.regex is not None:
            raise OptionError("Give json_schema or regex, not both.")


def read_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """A value for each sampling field that a request may leave unset."""
    defaults = dict(_FALLBACKS)
    for name in defaults:
        if generation_config.get(name) is not None:
            try:
                defaults[name] = getattr(SamplingParams(**{name: generation_config[name]}), name)
            except OptionError as error:
                logging.getLogger(__name__).warning("Ignoring a value in generation_config.json: %s", error)
    if generation_config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults


def complete(params: SamplingParams, defaults: Mapping[str, Any]) -> SamplingParams:
    """The same request with nothing left to chance: it has its defaults, and a seed."""
    fallbacks = {**defaults, "seed": secrets.randbits(32)}
    unset = {name: value for name, value in fallbacks.items() if getattr(params, name) is None}
    return dataclasses.replace(params, **unset)
