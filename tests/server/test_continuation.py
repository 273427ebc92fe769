"""A final assistant message, which the model goes on writing."""

import pytest

from tests.server.running import user

BEGUN = [*user("Count to 5."), {"role": "assistant", "content": "1, 2,"}]
REST = " 3, 4, 5."


def chat(server, messages, **extra):
    reply = server.openai.chat.completions.create(
        model="any", messages=messages, temperature=0, max_tokens=64, extra_body=extra
    )
    return reply.choices[0].message


def test_chat_completions_continue_only_when_asked(server):
    assert chat(server, BEGUN, continue_final_message=True, add_generation_prompt=False).content == REST
    assert chat(server, [BEGUN[0], BEGUN[1] | {"prefix": True}]).content == REST
    assert chat(server, BEGUN).reasoning_content  # a new turn


def test_responses_continue_when_asked(server):
    extra = {"continue_final_message": True}
    assert server.openai.responses.create(model="any", input=BEGUN, temperature=0, extra_body=extra).output_text == REST


@pytest.mark.parametrize("thinking", [{"type": "disabled"}, {"type": "adaptive"}])
def test_messages_always_continue(server, thinking):
    request = {"model": "any", "messages": BEGUN, "thinking": thinking}
    with server.anthropic.messages.stream(max_tokens=64, extra_body={"temperature": 0}, **request) as stream:
        message = stream.get_final_message()
    assert [block.text for block in message.content] == [REST]
    assert server.anthropic.messages.count_tokens(**request).input_tokens == (
        message.usage.input_tokens + message.usage.cache_read_input_tokens
    )
