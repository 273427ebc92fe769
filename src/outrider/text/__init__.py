"""Text in and out: the tokenizer, chats, end tokens, grammars, and the reading of replies."""

from outrider.text.chat_template import ChatTemplate
from outrider.text.conversation import Conversation
from outrider.text.end_tokens import end_token_ids
from outrider.text.images import ImageSyntax
from outrider.text.infill import Infill, SourceFile
from outrider.text.prompt import Prompt
from outrider.text.prompt_builder import PromptBuilder, PromptSource
from outrider.text.tokenizer import Tokenizer

__all__ = [
    "ChatTemplate",
    "Conversation",
    "ImageSyntax",
    "Infill",
    "Prompt",
    "PromptBuilder",
    "PromptSource",
    "SourceFile",
    "Tokenizer",
    "end_token_ids",
]
