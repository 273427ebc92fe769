"""The sampling options, and their defaults."""

import dataclasses
import logging
import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import core_schema

from outrider.checks import Options, checked, flag, instance_of, number, option, text, where, whole_number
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
BANNED_IDS = "outrider_banned_ids"  # in a generation config: the tokens that the model must never write

_stop_strings = checked(
    "a list of strings that are not empty",
    core_schema.no_info_before_validator_function(
        lambda value: [value] if isinstance(value, str) else value, instance_of(list, tuple)
    ),
    core_schema.list_schema(where(lambda string: isinstance(string, str) and string)),
)
_schema = checked("a JSON schema, as an object", instance_of(Mapping), core_schema.dict_schema())
_pattern = checked("a regular expression, as a string", instance_of(str))
_mapping = checked("a mapping from token ids to numbers", instance_of(Mapping))
_token_id, _bias = whole_number(0, _MOST), number(-math.inf, 1e30)


def _biases(name: str, value: Any) -> dict[int, float]:
    biases = {}
    for key, bias in _mapping(name, value).items():
        is_json_key = isinstance(key, str) and key.isdecimal() and len(key) <= 10
        token = _token_id(f"A token id in {name}", int(key) if is_json_key else key)
        biases[token] = _bias(f"{name}[{token}]", bias)
    return biases


@dataclass(frozen=True, kw_only=True)
class SamplingParams(Options, kind="sampling option"):
    """The options of one request: how its tokens are chosen, and when it ends.

    What is left unset comes from generation_config.json or the model's family, else temperature 0.7 and no filter.
    """

    max_tokens: int | None = option(
        None, whole_number(0), "By default, until the context is full. With prompt_logprobs it may be 0."
    )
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
    prompt_logprobs: int | None = option(
        None, whole_number(0, _MOST), "The same for each token of the prompt, given the tokens before it."
    )
    json_schema: Mapping[str, Any] | None = option(None, _schema, "The answer is JSON that fits this schema.")
    regex: str | None = option(None, _pattern, "The whole answer matches this regular expression.")
    max_reasoning_tokens: int | None = option(None, whole_number(0), "Close the think block after this many tokens.")
    cache_salt: str | None = option(None, text, "Requests share cached prefixes only if their salts are equal.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.json_schema is not None and self.regex is not None:
            raise OptionError("Give json_schema or regex, not both.")
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise OptionError("max_tokens must be at least 1, not 0, unless prompt_logprobs is given.")


def read_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """A value for each sampling field that a request may leave unset."""
    defaults, given = dict(_FALLBACKS), {name: generation_config.get(name) for name in _FALLBACKS}
    if isinstance(banned := generation_config.get(BANNED_IDS), list):
        given["logit_bias"] = dict.fromkeys(map(str, banned), -math.inf)
    for name, value in given.items():
        if value is not None:
            try:
                defaults[name] = getattr(SamplingParams(**{name: value}), name)
            except OptionError as error:
                logging.getLogger(__name__).warning("Ignoring one of the model's sampling defaults: %s", error)
    if generation_config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults


def complete(params: SamplingParams, defaults: Mapping[str, Any]) -> SamplingParams:
    """The same request with nothing left to chance: it has its defaults, and a seed."""
    fallbacks = {**defaults, "seed": secrets.randbits(32)}
    unset = {name: value for name, value in fallbacks.items() if getattr(params, name) is None}
    if params.logit_bias is not None and "logit_bias" in defaults:
        unset["logit_bias"] = {**defaults["logit_bias"], **params.logit_bias}
    return dataclasses.replace(params, **unset)
