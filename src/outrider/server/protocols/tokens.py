"""vLLM's /tokenize and /detokenize."""

from typing import Annotated, ClassVar

from pydantic import Field

from outrider.errors import RequestError
from outrider.server.client import Json
from outrider.server.protocols.chat import ChatFields, ChatMessage
from outrider.server.protocols.fields import Fields, Items
from outrider.text import Conversation


class TokenizeRequest(ChatFields):
    """The body of /tokenize."""

    refused: ClassVar = ChatFields.refused | {"return_token_strs": "Use /detokenize."}
    prompt: str | None = None
    messages: Annotated[Items[ChatMessage], Field(min_length=1)] | None = None
    add_special_tokens: bool | None = None

    def subject(self, template_defaults: Json, sees_images: bool) -> Conversation | str:
        if self.prompt is not None and self.messages is None:
            return self.prompt
        if self.prompt is not None or self.messages is None:
            raise RequestError("Give either prompt or messages.")
        if self.add_special_tokens:
            raise RequestError("add_special_tokens cannot go with messages: the chat template adds them.")
        return self.conversation(self.messages, template_defaults, sees_images)


class DetokenizeRequest(Fields):
    """The body of /detokenize."""

    model: str | None = None
    tokens: Items[int]
