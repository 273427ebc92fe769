"""Rewrites a body from the spellings of other servers, such as llama.cpp and vLLM, into ours.

Ours wins where a body has both. Another's field whose value is not valid stays as it is, and so is ignored.
"""

from collections.abc import Callable, Mapping
from typing import Any, get_args

from outrider.server.client import Json
from outrider.text.efforts import Effort

_NO_LIMIT = 2**31 - 1
_BANNED = float("-inf")


def _is_limit(value: Any) -> bool:
    return type(value) is int and value != 0 and value >= -2  # -1 is no limit, and -2 is until the context is full


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_penalty(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value <= 100


def respell_sampling(body: Json) -> Json:
    """For every route that generates."""
    if body.get("repeat_last_n") != 0:  # which turns the penalty off
        body = _renamed(body, "repetition_penalty", ("repeat_penalty",), _is_penalty)
    body = _renamed(body, "seed", ("random_seed",), _is_count)
    if body.get("seed") == -1:  # a new one each time, even if the server has a default
        body = body | {"seed": None}
    if type(body.get("top_p")) in (int, float) and body["top_p"] == 0:  # only the likeliest token
        body = _without(body, "top_p") | {"top_k": 1}
    if isinstance(pairs := body.get("logit_bias"), list) and all(map(_is_bias, pairs)):
        body = body | {"logit_bias": {str(token): _BANNED if bias is False else bias for token, bias in pairs}}
    return body


def respell_choices(body: Json) -> Json:
    """For completions and chat completions."""
    match body.get("response_format"):
        case {"type": "json_object" | "json_schema", "schema": dict(schema), **rest} if schema:
            body = body | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}, **rest}}
    body = _renamed(body, "max_tokens", ("n_predict", "num_predict", "max_new_tokens"), _is_limit)
    limits = {name: body.get(name) for name in ("max_tokens", "max_completion_tokens")}
    return body | {name: _NO_LIMIT for name, limit in limits.items() if _is_limit(limit) and not _is_count(limit)}


def respell_chat(body: Json) -> Json:
    """For chat completions."""
    if body.get("tool_choice") == "any":
        body = body | {"tool_choice": "required"}
    if body.get("reasoning_effort") in ("default", "auto"):
        body = _without(body, "reasoning_effort")
    budgets = ("thinking_budget", "thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens")
    body = _renamed(body, "max_reasoning_tokens", budgets, _is_count)
    for name in ("reasoning", "thinking", "enable_thinking", "think"):
        if meaning := _reasoning_fields(body.get(name)):
            body = meaning | _without(body, name)
    if body.get("enable_thinking") is not True:
        return body
    body, kwargs = _without(body, "enable_thinking"), body.get("chat_template_kwargs", {})
    if "reasoning_effort" in body or not isinstance(kwargs, dict):
        return body
    return body | {"chat_template_kwargs": {"enable_thinking": True} | kwargs}  # on, with no effort named


def respell_truncation(body: Json) -> Json:
    """For embeddings and reranking."""
    body = _renamed(body, "truncate", ("truncation",), lambda value: isinstance(value, bool))
    if body.get("truncate_prompt_tokens") == -1:  # to the context
        body = {"truncate": True} | _without(body, "truncate_prompt_tokens")
    if "truncate_prompt_tokens" in body:
        raise ValueError("truncate_prompt_tokens can only be -1, which cuts a text to the context.")
    if body.get("truncate") in ("END", "NONE"):
        body = body | {"truncate": body["truncate"] == "END"}
    return body


def _reasoning_fields(setting: Any) -> Json:
    """Our fields for a switch or an object that sets the reasoning."""
    fields: Json = {}
    match setting:
        case {"effort": str(effort)} if effort in get_args(Effort):
            fields["reasoning_effort"] = effort
        case False | {"enabled": False} | {"type": "disabled"}:
            fields["reasoning_effort"] = "none"
        case True | {"enabled": True} | {"type": "enabled" | "adaptive"}:
            fields["enable_thinking"] = True
    match setting:
        case {"max_tokens": budget} | {"budget_tokens": budget} if _is_count(budget):
            fields["max_reasoning_tokens"] = budget
    return fields


def _renamed(body: Json, ours: str, others: tuple[str, ...], is_valid: Callable[[Any], bool]) -> Json:
    name = next((name for name in others if is_valid(body.get(name))), None)
    return body if name is None or ours in body else _without(body, name) | {ours: body[name]}


def _without(body: Mapping[str, Any], name: str) -> Json:
    return {key: value for key, value in body.items() if key != name}


def _is_bias(pair: object) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and type(pair[0]) is int
