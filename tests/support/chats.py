"""Tools, and a template and a checkpoint for each format of tool calls."""

import json
import shutil
from importlib import resources

from outrider.service import GenerationRequest
from outrider.text import Conversation
from tests.support import TINY

_HERMES = """
{%- if tools %}<|im_start|>system{{ '\\n' }}{{ tools | tojson }}<|im_end|>{{ '\\n' }}{% endif -%}
{%- for m in messages -%}
  <|im_start|>{{ m.role ~ '\\n' }}
  {%- if m.reasoning_content %}{{ '<think>\\n' ~ m.reasoning_content ~ '\\n</think>\\n\\n' }}{% endif -%}
  {{ m.content }}
  {%- for call in m.tool_calls -%}
    {{ '\\n' if m.content or not loop.first }}{{ '<tool_call>\\n' ~ call.function | tojson ~ '\\n</tool_call>' }}
  {%- endfor -%}
  <|im_end|>{{ '\\n' }}
{%- endfor -%}
{%- if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif -%}
"""
_KIMI = """
{%- if tools %}<|im_start|>tool_declare<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif -%}
{%- for m in messages -%}
  <|im_start|>{{ m.role }}<|im_middle|>
  {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif -%}
  {%- if m.role == 'tool' %}## Return of {{ m.tool_call_id ~ '\\n' }}{% endif -%}
  {{ m.content }}
  {%- for call in m.tool_calls -%}
    {{ '<|tool_calls_section_begin|>' if loop.first }}<|tool_call_begin|>{{ call.id -}}
    <|tool_call_argument_begin|>{{ call.function.arguments | tojson -}}
    <|tool_call_end|>{{ '<|tool_calls_section_end|>' if loop.last }}
  {%- endfor -%}
  <|im_end|>
{%- endfor -%}
{%- if add_generation_prompt %}<|im_start|>assistant<|im_middle|>{% endif -%}
"""
_LLAMA3 = """
{%- if tools %}<|im_start|>system{{ '\\n\\n' }}{{ tools | tojson }}<|im_end|>{% endif -%}
{%- for m in messages -%}
  <|im_start|>{{ m.role ~ '\\n\\n' }}
  {%- if 'tool_calls' in m -%}
    {{ raise_exception('One call, please') if m.tool_calls | length != 1 -}}
    {{ {'name': m.tool_calls[0].function.name, 'parameters': m.tool_calls[0].function.arguments} | tojson }}
  {%- else %}{{ m.content }}{% endif -%}
  <|im_end|>
{%- endfor -%}
{%- if add_generation_prompt %}<|im_start|>assistant{{ '\\n\\n' }}{% endif -%}
"""
_PLAIN = """
{%- for m in messages -%}
  <|im_start|>{{ m.role ~ '\\n' }}
  {%- if m.reasoning_content %}{{ '<think>\\n' ~ m.reasoning_content ~ '\\n</think>\\n\\n' }}{% endif -%}
  {{ m.content }}<|im_end|>{{ '\\n' }}
{%- endfor -%}
{%- if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif -%}
"""
TEMPLATES = {
    "xml": (TINY / "chat_template.jinja").read_text(),
    "hermes": _HERMES,
    "llama3": _LLAMA3,
    "plain": _PLAIN,
    "kimi": _KIMI,
    "k3": resources.files("outrider.models.kimi").joinpath("k3.jinja").read_text(),
}
_KIMI_TAGS = ("tool_calls_section_begin", "tool_calls_section_end", "tool_call_begin", "tool_call_argument_begin")
_TAGS = {"kimi": (*_KIMI_TAGS, "tool_call_end", "im_middle"), "k3": ("open", "close", "sep", "end_of_msg")}
_TAGS["llama3"] = ("python_tag",)


def tool(name, required=None, **properties):
    required = list(properties) if required is None else required
    parameters = {"type": "object", "properties": properties, "required": required}
    return {
        "type": "function",
        "function": {"name": name, "description": "Get the forecast.", "parameters": parameters},
    }


WEATHER = tool("get_weather", city={"type": "string"}, days={"type": "integer"})


def user(text):
    return {"role": "user", "content": text}


def chat_prompt(prompts, messages, tools=None, **how):
    return prompts.build(Conversation.checked(messages, tools, **how))


def prepare_chat(service, messages, params, *, streams=False, **how):
    """A generation that is checked, but not started."""
    return service.prepare(GenerationRequest([chat_prompt(service.prompts, messages, **how)], params, streams))[0]


def write_with_format(folder, name):
    """The tiny model, with another template. The tags become tokens, in rows that its embedding has to spare."""
    shutil.copytree(TINY, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(TEMPLATES[name])
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"]
    if name in ("plain", "llama3"):  # such a model lacks Qwen's tokens for the tags of a call
        for token in added:
            token["content"] = token["content"].replace("tool_", "unused_")
    for tag in _TAGS.get(name, ()):
        added.append(added[-1] | {"id": added[-1]["id"] + 1, "content": f"<|{tag}|>", "special": tag == "end_of_msg"})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder
