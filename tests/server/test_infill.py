"""Code completion: `suffix`, and /infill as editors call it."""

import pytest

from outrider import SamplingParams
from outrider.service import GenerationRequest
from tests.server.running import events, serving
from tests.support.coders import write_coder
from tests.support.stepping import open_service

GAP = {"input_prefix": "import os\n\ndef f(x):\n", "input_suffix": "\n    return y\n", "prompt": "    y = "}
GREEDY = {"temperature": 0, "n_predict": 12}
HEADING = "<|repo_name|>myproject\n{}<|file_sep|>filename\n"


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    with open_service(write_coder(tmp_path_factory.mktemp("coder")), max_context=400) as service:
        yield service


@pytest.fixture(scope="module")
def editor(coder):
    with serving(coder) as clients:
        yield clients


def infill(editor, **body):
    response = editor.http.post("/infill", json=GAP | GREEDY | body)
    assert response.status_code == 200, response.text
    return events(response) if body.get("stream") else response.json()


def raw(coder, *parts):
    prompt = [token for part in parts for token in coder.raw_token_ids(part)]
    return coder.submit(GenerationRequest([prompt], SamplingParams(temperature=0, max_tokens=12)))[0].result()


def test_suffix(coder, editor):
    answer = editor.http.post("/v1/completions", json={"prompt": "def f(", "suffix": "):\n"} | GREEDY).json()
    expected = raw(coder, "<|fim_prefix|>def f(<|fim_suffix|>):\n<|fim_middle|>")
    assert answer["choices"][0]["text"] == expected.text
    assert answer["usage"]["prompt_tokens"] == expected.stats.prompt_tokens


def test_continue_writes_the_tokens_itself(coder, editor):
    prompt = "<|fim_prefix|>def f(<|fim_suffix|>):\n<|fim_middle|>"
    body = {"prompt": prompt, "stream": True, "stop": ["<|fim_pad|>"], "mirostat": 0} | GREEDY
    parts = events(editor.http.post("/completion", json=body))
    assert "".join(part["content"] for part in parts) == raw(coder, prompt).text


def test_a_keystroke_computes_only_its_line_and_the_suffix(coder, editor):
    prefix = "import sys\n" * 30
    _, again = (infill(editor, input_prefix=prefix, prompt=line, input_suffix="\n" + prefix) for line in ("y", "y ="))
    assert again["timings"]["cache_n"] >= len(coder.raw_token_ids(prefix))


def test_a_stream_adds_up_to_the_whole(coder, editor):
    opening = HEADING.format("") + "<|fim_prefix|>" + GAP["input_prefix"]
    expected = raw(coder, opening, GAP["prompt"], f"<|fim_suffix|>{GAP['input_suffix']}<|fim_middle|>")
    whole, (*parts, last) = infill(editor, return_tokens=True), infill(editor, stream=True)
    assert whole["content"] == "".join(part["content"] for part in parts) == expected.text
    assert whole["tokens"] == [token for part in parts for token in part["tokens"]] == expected.token_ids
    assert (last["stop"], last["content"], any(part["stop"] for part in parts)) == (True, "", False)
    assert (last["tokens_evaluated"], last["stop_type"]) == (expected.stats.prompt_tokens, "limit")


def test_llama_vim_warms_the_cache_with_other_files(editor):
    extra = [{"text": "import sys\n" * 40, "time": [1, 2], "filename": "a.py"}]
    ignored = {"samplers": [], "cache_prompt": True, "t_max_prompt_ms": 1, "t_max_predict_ms": 1, "id_slot": 0}
    empty = dict.fromkeys(GAP, "")
    assert infill(editor, **empty, **ignored, input_extra=extra, n_predict=0, response_fields=[""]) == {}
    fields = ["content", "timings/prompt_n", "timings/cache_n", "truncated", "tokens_cached"]
    answer = infill(editor, **ignored, input_extra=extra, top_k=40, top_p=0.9, response_fields=fields)
    assert list(answer) == fields
    assert answer["timings/cache_n"] > 120 > answer["timings/prompt_n"]


@pytest.mark.parametrize("tag", ["<|file_sep|>", "<|fim_pad|>", "<|endoftext|>"])
def test_its_end_tokens(coder, editor, tag):
    answer = infill(editor, logit_bias=[[coder.raw_token_ids(tag)[0], 100]])
    assert (answer["content"], answer["stop_type"], answer["tokens_predicted"]) == ("", "eos", 1)


def test_a_smaller_indent_or_a_stop_string_ends_it(editor):
    forced = {"regex": "1\n    z = 2\n  w = 3", "n_predict": -1}
    by_indent, by_word = infill(editor, **forced, n_indent=4), infill(editor, **forced, stop=["z ="])
    assert (by_indent["content"], by_indent["stop_type"]) == ("1\n    z = 2\n  ", "limit")
    assert (by_word["content"], by_word["stop_type"], by_word["stopping_word"]) == ("1\n    ", "word", "z =")


def test_a_long_file_is_trimmed_for_an_editor_and_refused_otherwise(editor):
    code = "x = 1\n" * 400
    answer = infill(editor, input_prefix=code)
    assert (answer["truncated"], answer["tokens_evaluated"], infill(editor)["truncated"]) == (True, 388, False)
    refusal = editor.http.post("/v1/completions", json={"prompt": code, "suffix": "y"}).json()
    assert refusal["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/infill", GAP, "has no fill-in-the-middle tokens"),
        ("/infill", {"input_prefix": ""}, "input_suffix is required"),
        ("/infill", GAP | {"input_extra": [{"filename": "a"}]}, "input_extra[0].text is required"),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, "has no fill-in-the-middle tokens"),
        ("/v1/completions", {"prompt": [1], "suffix": "b"}, "prompt must be text"),
        ("/v1/completions", {"prompt": "a", "suffix": "b", "echo": True}, "echo or suffix, not both"),
    ],
)
def test_mistakes(server, route, body, cause):
    response = server.http.post(route, json=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
