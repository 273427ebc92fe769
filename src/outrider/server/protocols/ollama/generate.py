"""Ollama's /api/generate: the request."""

import re
from functools import cached_property

from outrider.errors import RequestError
from outrider.server.client import Json
from outrider.server.protocols.fields import Items
from outrider.server.protocols.ollama.chat import with_images
from outrider.server.protocols.ollama.context import Turns, read_context
from outrider.server.protocols.ollama.fields import GenerationFields
from outrider.service import GenerationRequest
from outrider.text import Conversation, Infill

_ONLY_THE_PROMPT = re.compile(r"\{\{-? *\.Prompt *-?\}\}")


class GenerateRequest(GenerationFields):
    """The body of /api/generate. Ollama's own client sends an empty text for each field that it leaves unset."""

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    raw: bool = False
    images: Items[str] = []
    context: Items[int] = []

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    @cached_property
    def turns(self) -> Turns:
        """The conversation up to the prompt, with no images. A new system prompt replaces the context's."""
        earlier = read_context(self.context)
        if self.system:
            earlier = [("system", self.system), *(turn for turn in earlier if turn[0] != "system")]
        return [*earlier, ("user", self.prompt)]

    def translate(self, template_defaults: Json, has_template: bool) -> GenerationRequest:
        if self.template and not _ONLY_THE_PROMPT.fullmatch(self.template):
            raise RequestError("template is not supported. Use raw, or start the server with --chat-template.")
        if self.raw and (self.system or self.context):
            raise RequestError("raw cannot be given with system or context, which need the chat template.")
        is_raw = self.raw or bool(self.template)
        if self.images and (is_raw or self.suffix):
            raise RequestError("images need the chat template, so they cannot be given with raw, template or suffix.")
        if is_raw:
            return self.request_for(self.prompt)
        if self.suffix:
            return self.request_for(Infill(self.prompt, self.suffix))
        if not (has_template or self.system or self.context or self.images):  # a base model goes on with the text
            return self.request_for(self.prompt)
        messages: list[Json] = [{"role": role, "content": text} for role, text in self.turns]
        messages[-1]["content"] = with_images(self.prompt, self.images)
        return self.request_for(Conversation(messages, template_kwargs=self.thinking_kwargs(template_defaults)))
