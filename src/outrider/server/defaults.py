"""What a server's owner sets for every request."""

import dataclasses
from collections.abc import Set
from dataclasses import dataclass

from outrider.errors import OptionError
from outrider.sampling import SamplingParams
from outrider.server.client import Json
from outrider.service import GenerationRequest
from outrider.text import Conversation

_UNSET = vars(SamplingParams())


@dataclass(frozen=True)
class Defaults:
    """Template variables and sampling options for what a request leaves unset. `max_tokens` is also a cap."""

    template_kwargs: Json
    params: SamplingParams

    def __post_init__(self) -> None:
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self.params, name) is not None:
                raise OptionError(f"{name} must be asked for by each request, as it changes the shape of the answer.")

    def apply(self, request: GenerationRequest, given: Set[str]) -> GenerationRequest:
        """The request as this server runs it. `given` names the body's fields, as an explicit false is not unset."""
        params, prompt, kept = request.params, request.prompts[0], set(given)
        if not isinstance(prompt, Conversation):
            kept.add("max_reasoning_tokens")
        has_tools = isinstance(prompt, Conversation) and prompt.tools
        if has_tools or params.json_schema is not None or params.regex is not None:
            kept |= {"json_schema", "regex"}  # a reply has one grammar
        unset = [name for name, value in vars(params).items() if name not in kept and value == _UNSET[name]]
        changes = {name: getattr(self.params, name) for name in unset}
        changes["max_tokens"] = min(filter(None, [params.max_tokens, self.params.max_tokens]), default=None)
        return dataclasses.replace(request, params=dataclasses.replace(params, **changes))
