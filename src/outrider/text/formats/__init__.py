"""The formats of reasoning and tool calls, one to a file. A model's template shows which is its own."""

from typing import Any

from outrider.errors import RequestError
from outrider.text.chat_template import ChatTemplate
from outrider.text.formats.base import Messages, ReplyFormat
from outrider.text.formats.hermes import Hermes
from outrider.text.formats.kimi import Kimi
from outrider.text.formats.kimi_k3 import KimiK3
from outrider.text.formats.llama3 import Llama3
from outrider.text.formats.prompted import Prompted
from outrider.text.formats.qwen_xml import QwenXml

__all__ = ["ReplyFormat", "find_format"]

_FORMATS = (QwenXml(), Hermes(), Kimi(), KimiK3(), Llama3())
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "A tool.", "parameters": _PARAMETERS}}
_CALL = {"id": "probe0001", "type": "function", "function": {"name": "probe", "arguments": {"key": "value"}}}


def find_format(template: ChatTemplate) -> ReplyFormat:
    user = {"role": "user", "content": "Hi"}
    prompt = _try(template, [user, {"role": "assistant", "content": "", "tool_calls": [_CALL]}], [_TOOL])
    if known := next((known for known in _FORMATS if known.is_used_in(prompt)), None):
        return known
    return Prompted(has_system_role="Probe 7c1e" in _try(template, [{"role": "system", "content": "Probe 7c1e"}, user]))


def _try(template: ChatTemplate, messages: Messages, tools: list[dict[str, Any]] | None = None) -> str:
    try:
        return template.render(messages, tools=tools, add_generation_prompt=False)
    except RequestError:
        return ""
