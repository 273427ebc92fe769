"""A chat template in place of the model's."""

import pytest

from outrider import LLM, SamplingParams
from outrider.errors import OptionError
from tests.support import TINY
from tests.support.chats import user


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_it_renders_with_the_models_special_tokens(tmp_path, encoding):
    (file := tmp_path / "chat.jinja").write_text("{{ eos_token }}é{{ messages[0].content }}", encoding=encoding)
    params = SamplingParams(max_tokens=8, temperature=0)
    with LLM(TINY, chat_template=file, threads=1, max_context=64) as llm:
        chat, (raw,) = llm.chat([user("def ")], params), llm.generate("<|im_end|>édef ", params)
    assert (chat.token_ids, chat.stats.prompt_tokens) == (raw.token_ids, raw.stats.prompt_tokens)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read: No such file"),
        (b"caf\xe9", "not UTF-8"),
        (b'{\n  "chat_template": "{{ messages[0].content }}"\n}', "is JSON"),
        (b"", "never reads `messages`"),
        (b"\n{% for m in messages %}", "broken at line 2"),
        (b"{{ messages" + b"[(" * 5000, "nested too deeply"),
        (b"messages" * 200_000, "has over 1,048,576 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_at_the_start(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "chat.jinja").write_bytes(content)
    with pytest.raises(OptionError, match=cause):
        LLM(TINY, chat_template=tmp_path / "chat.jinja")
