"""The formats of reasoning and tool calls, one to a file. A model's template shows which is its own."""

from outrider.errors import RequestError
from outrider.text.chat_template import ChatTemplate
from outrider.text.formats.base import ReplyFormat
from outrider.text.formats.hermes import Hermes
from outrider.text.formats.kimi import Kimi
from outrider.text.formats.kimi_k3 import KimiK3
from outrider.text.formats.qwen_xml import QwenXml

__all__ = ["ReplyFormat", "find_format"]

_FORMATS = (QwenXml(), Hermes(), Kimi(), KimiK3())
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "A tool.", "parameters": _PARAMETERS}}
_CALL = {"id": "probe0001", "type": "function", "function": {"name": "probe", "arguments": {"key": "value"}}}


def find_format(template: ChatTemplate) -> ReplyFormat:
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]
    try:
        prompt = template.render(messages, tools=[_TOOL], add_generation_prompt=False)  # type: ignore[arg-type]
    except RequestError:
        return ReplyFormat()
    return next((known for known in _FORMATS if known.is_used_in(prompt)), ReplyFormat())
