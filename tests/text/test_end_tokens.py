import pytest

from outrider.errors import CheckpointError
from outrider.text import ChatTemplate, Tokenizer, end_token_ids

END_OF_TEXT, IM_END = 2032, 2034
ANSWER = "{{ messages[-1].content }}"


def test_published_layouts(qwen, smollm):
    assert end_token_ids(qwen, Tokenizer.load(qwen), ChatTemplate.load(qwen)) == {END_OF_TEXT, IM_END}
    assert end_token_ids(qwen, None, None) == {END_OF_TEXT}
    assert end_token_ids(smollm, Tokenizer.load(smollm), ChatTemplate.load(smollm)) == {2}


def test_every_source_counts(make_checkpoint, byte_level_json):
    files = {
        "config.json": {"eos_token_id": 0, "text_config": {"eos_token_id": [1, -1, None]}},
        "generation_config.json": {"eos_token_id": [2, 3]},
        "tokenizer.json": byte_level_json,
        "tokenizer_config.json": {"eos_token": "<|endoftext|>", "chat_template": ANSWER + "<|im_end|>"},
    }
    checkpoint = make_checkpoint(files)
    assert end_token_ids(checkpoint, Tokenizer.load(checkpoint), ChatTemplate.load(checkpoint)) == {
        0,
        1,
        2,
        3,
        END_OF_TEXT,
        IM_END,
    }


def test_an_id_that_is_no_number_is_named(make_checkpoint):
    with pytest.raises(CheckpointError, match=r"eos_token_id in generation_config\.json.*'</s>'"):
        end_token_ids(make_checkpoint({"generation_config.json": {"eos_token_id": "</s>"}}), None, None)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (ANSWER + " <|im_end|>\n<|im_start|>", {IM_END}),
        (ANSWER + "\nUser: <|im_end|>", set()),
        (ANSWER + "</think>", set()),  # added, but not special
        ("<|im_end|>", set()),
        ("{% if %}", set()),
        ("{{ raise_exception('No') }}", set()),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", set()),
        ("{% set s = 'x' * 99999 %}{% for a in s %}{% for b in s %}{% endfor %}{% endfor %}", set()),
        ("{% macro m(n) %}{{ m(n - 1) ~ m(n - 1) if n }}{% endmacro %}{{ m(60) }}", set()),
        ("{% set n = namespace(s='x') %}{% for _ in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}", set()),
        ("{{ 9 ** (9 ** 12) }}", set()),
        ("{{ 'x' * 10 ** 12 }}", set()),
    ],
)
def test_odd_templates_neither_fail_nor_hang(make_checkpoint, byte_level_json, source, expected):
    checkpoint = make_checkpoint({"tokenizer.json": byte_level_json, "chat_template.jinja": source})
    assert end_token_ids(checkpoint, Tokenizer.load(checkpoint), ChatTemplate.load(checkpoint)) == expected
