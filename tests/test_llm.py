import dataclasses
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest

from outrider import LLM, SamplingParams
from tests.support import GREETING, TINY

END_OF_TURN = 2034
NO_THINKING = {"enable_thinking": False}
CODE = "import os\nimport sys\n"


@pytest.fixture(scope="module")
def llm():
    with LLM(TINY, threads=1, max_context=512) as llm:
        yield llm


def user(content):
    return [{"role": "user", "content": content}]


def greedy(**options):
    return SamplingParams(temperature=0, **options)


def ask(llm, content, **options):
    return llm.chat(user(content), greedy(**options), chat_template_kwargs=NO_THINKING)


def ask_in_pieces(llm, content, **options):
    return list(llm.stream(user(content), greedy(**options), chat_template_kwargs=NO_THINKING))


def test_chat_ends_at_the_end_token_and_keeps_it_out_of_the_text(llm):
    result = ask(llm, "Hello", logprobs=0)
    assert (result.text, result.finish_reason) == (GREETING, "stop")
    assert result.token_ids == [*llm.tokenize(GREETING), END_OF_TURN]
    assert len(result.logprobs) == len(result.token_ids)


def test_every_form_of_one_prompt_gives_a_list_of_one(llm):
    ids = llm.tokenize(CODE)
    [expected] = llm.generate(CODE, greedy(max_tokens=8))
    assert expected.text == llm.detokenize(expected.token_ids)
    for prompt in ([CODE], (CODE,), ids, tuple(ids), [ids], np.array(ids), np.array([ids]), list(np.array(ids))):
        assert [result.token_ids for result in llm.generate(prompt, greedy(max_tokens=8))] == [expected.token_ids]


def test_no_prompts_give_no_results(llm):
    assert llm.generate([]) == []


def test_results_keep_the_order_of_prompts_and_use_their_own_params(llm):
    prompts = [CODE, [1, 2, 3], "class Error(Exception):\n"] * 4  # more than run at once
    params = [SamplingParams(max_tokens=24 - 2 * index, seed=index, ignore_eos=True) for index in range(12)]
    alone = [llm.generate([prompt], own)[0].token_ids for prompt, own in zip(prompts, params, strict=True)]
    assert [result.token_ids for result in llm.generate(prompts, params)] == alone
    assert [len(token_ids) for token_ids in alone] == list(range(24, 0, -2))


def test_a_result_is_plain_json(llm):
    [result] = llm.generate(CODE, SamplingParams(max_tokens=np.int64(3), seed=np.int64(1), logprobs=2))
    record = json.loads(json.dumps(dataclasses.asdict(result), allow_nan=False))
    assert {"token_ids", "text", "finish_reason", "seed", "logprobs", "top_logprobs", "stats"} <= set(record)
    assert {"cached_tokens", "drafted_tokens", "accepted_tokens", "prefill_seconds"} <= set(record["stats"])
    assert record["stats"]["prompt_tokens"] == len(llm.tokenize(CODE))


def test_an_end_token_at_the_limit_is_a_stop(llm):
    whole = ask(llm, "Count to 5.").token_ids
    assert ask(llm, "Count to 5.", max_tokens=len(whole)).finish_reason == "stop"
    cut = ask(llm, "Count to 5.", max_tokens=len(whole) - 1)
    assert (cut.token_ids, cut.text, cut.finish_reason) == (whole[:-1], "1, 2, 3, 4, 5.", "length")


def test_ignore_eos_goes_on(llm):
    result = ask(llm, "Say Oslo.", ignore_eos=True, max_tokens=20)
    assert END_OF_TURN in result.token_ids[:-1]
    assert (len(result.token_ids), result.finish_reason) == (20, "length")


@pytest.mark.parametrize("token", [2032, END_OF_TURN, 77])
def test_each_end_token_of_the_checkpoint_stops(tmp_path, token):
    folder = shutil.copytree(TINY, tmp_path / "model", ignore=shutil.ignore_patterns("generation_config.json"))
    (folder / "generation_config.json").write_text('{"eos_token_id": [76, 77]}')
    with LLM(folder, threads=1) as llm:
        [result] = llm.generate(CODE, greedy(max_tokens=3, logit_bias={token: 100}))
    assert (result.token_ids, result.text, result.finish_reason) == ([token], "", "stop")


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        (["How"], "Hello! 👋 "),
        (["w can I h"], "Hello! 👋 Ho"),
        (["help", "👋"], "Hello! "),
        (["H"], ""),
        ("can", "Hello! 👋 How "),
    ],
)
def test_a_stop_string_ends_the_output_and_no_part_of_it_shows(llm, stop, text):
    result = ask(llm, "Hello", stop=stop)
    assert (result.text, result.finish_reason) == (text, "stop")
    strings = [stop] if isinstance(stop, str) else stop
    assert any(string in llm.detokenize(result.token_ids) for string in strings)
    assert not any(string in llm.detokenize(result.token_ids[:-1]) for string in strings)
    assert "".join(piece.text for piece in ask_in_pieces(llm, "Hello", stop=stop)) == text


def test_the_start_of_a_stop_string_that_never_comes_is_kept(llm):
    assert "".join(piece.text for piece in ask_in_pieces(llm, "Hello", stop=["help?!", "How cat"])) == GREETING


def test_pieces_add_up_to_the_result_wherever_it_is_cut(llm):
    whole = ask(llm, "Hello").token_ids
    # With drafts, timing decides where a piece ends, and the last may hold the emoji.
    with LLM(TINY, threads=1, max_context=512, speculate="off") as plain:
        for each, max_tokens in product((llm, plain), range(1, len(whole) + 1)):
            *earlier, last = pieces = ask_in_pieces(each, "Hello", max_tokens=max_tokens)
            tokens = [token for piece in pieces for token in piece.token_ids]
            assert tokens == last.result.token_ids == whole[:max_tokens]
            assert "".join(piece.text for piece in pieces) == last.result.text
            assert last.result.text == ask(each, "Hello", max_tokens=max_tokens).text
            assert all(piece.result is None and "\ufffd" not in piece.text for piece in earlier)
    assert any("👋" in piece.text for piece in earlier)


def test_a_stream_takes_a_raw_prompt(llm):
    params = SamplingParams(max_tokens=20, seed=4)
    [expected] = llm.generate(CODE, params)
    for prompt in (CODE, llm.tokenize(CODE)):
        assert "".join(piece.text for piece in llm.stream(prompt, params)) == expected.text


@pytest.mark.parametrize(("prompt_tokens", "max_tokens"), [(500, None), (500, 10**30), (511, None)])
def test_output_ends_when_the_context_is_full(llm, prompt_tokens, max_tokens):
    [result] = llm.generate([7] * prompt_tokens, greedy(max_tokens=max_tokens, ignore_eos=True))
    assert (prompt_tokens + len(result.token_ids), result.finish_reason) == (512, "length")


def test_logits_have_a_row_per_token_and_belong_to_the_caller(llm):
    whole = llm.logits(list(range(512)))
    assert (whole.shape, whole.dtype) == ((512, 2048), np.float32)
    llm.logits([9, 9, 9])
    assert np.array_equal(llm.logits([0, 1, 2]), whole[:3])
    assert np.array_equal(llm.logits(CODE), llm.logits(llm.tokenize(CODE)))


@pytest.mark.parametrize("text", ["", "Zürich, 北京 👋\n", "<|im_start|>user"])
def test_detokenize_undoes_tokenize(llm, text):
    assert llm.detokenize(llm.tokenize(text)) == text


def test_raw_prompts_get_the_tokenizers_bos_and_chats_do_not(llm, tmp_path):
    from tokenizers import Tokenizer, processors

    folder = shutil.copytree(TINY, tmp_path / "model", copy_function=shutil.copyfile)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", 2032)])
    tokenizer.save(str(folder / "tokenizer.json"))
    with LLM(folder, threads=1) as with_bos:
        assert with_bos.tokenize(CODE) == [2032, *llm.tokenize(CODE)]
        assert np.array_equal(with_bos.logits(CODE), llm.logits([2032, *llm.tokenize(CODE)]))
        assert ask(with_bos, "Hello").stats.prompt_tokens == ask(llm, "Hello").stats.prompt_tokens
        with pytest.raises(ValueError, match="empty"):
            with_bos.generate("")


def test_calls_from_several_threads_give_what_they_give_alone(llm):
    def call(index):
        params = SamplingParams(max_tokens=20, seed=index)
        match index % 4:
            case 0:
                return [result.token_ids for result in llm.generate([CODE, [index]], params)]
            case 1:
                return llm.chat(user(f"Count to {index}."), params).token_ids
            case 2:
                return "".join(piece.text for piece in llm.stream(CODE, params))
        return llm.logits(list(range(index))).tobytes()

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(call, range(36))) == list(map(call, range(36)))


def test_a_stream_that_is_not_being_read_holds_up_nothing(llm):
    stream = llm.stream(user("Hello"), greedy(), chat_template_kwargs=NO_THINKING)
    first = next(stream)
    assert ask(llm, "Say Oslo.").text == "Oslo."
    assert first.text + "".join(piece.text for piece in stream) == GREETING
