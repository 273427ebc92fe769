"""Text in and out: the tokenizer, the chat template, end tokens and streaming."""

from outrider.text.chat_template import ChatTemplate
from outrider.text.end_tokens import end_token_ids
from outrider.text.stream import TextStream
from outrider.text.tokenizer import Tokenizer

__all__ = ["ChatTemplate", "TextStream", "Tokenizer", "end_token_ids"]
