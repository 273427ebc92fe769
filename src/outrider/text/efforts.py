"""Fits a reasoning effort to a chat template, which may take only some of the levels that clients send."""

from typing import Any, Literal, get_args

from outrider.errors import RequestError
from outrider.text.chat_template import ChatTemplate

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra"]  # the last is Codex's

_LEVELS: tuple[str, ...] = get_args(Effort)
_PROBE = [{"role": "user", "content": "Hi"}]
_PROBE_STEPS = 20_000


def with_nearest_effort(kwargs: dict[str, Any] | None, template: ChatTemplate) -> dict[str, Any] | None:
    """A template's variables, with the nearest `reasoning_effort` that it takes. Of two, that is the lower."""
    if not kwargs or kwargs.get("reasoning_effort") not in _LEVELS:
        return kwargs
    wanted = _LEVELS.index(kwargs["reasoning_effort"])
    levels = range(min(wanted, 1), len(_LEVELS))  # no effort is lowered to none at all
    for level in sorted(levels, key=lambda level: abs(level - wanted)):
        fitted = kwargs | {"reasoning_effort": _LEVELS[level]}
        try:
            template.render(_PROBE, template_kwargs=fitted, max_steps=_PROBE_STEPS)
        except RequestError:
            continue
        return fitted
    return kwargs  # the effort is not the fault, which the real rendering will name
