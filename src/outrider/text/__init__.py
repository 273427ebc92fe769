"""Text in and out: the tokenizer, chats, end tokens, grammars, and the reading of replies."""

from outrider.text.chat_template import ChatTemplate
from outrider.text.end_tokens import end_token_ids
from outrider.text.tokenizer import Tokenizer

__all__ = ["ChatTemplate", "Tokenizer", "end_token_ids"]
