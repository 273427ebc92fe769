import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider.text import Prompt, Tokenizer
from outrider.text.reply import ReplyReader
from outrider.text.stream import TextStream


@pytest.fixture(scope="module", params=["byte_level_json", "sentencepiece_json"])
def tokenizer(request, make_checkpoint):
    return Tokenizer.load(make_checkpoint({"tokenizer.json": request.getfixturevalue(request.param)}))


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def phrases(min_size, max_size):
    return st.lists(st.sampled_from([*"ab .*\n👋北", "ab", " the"]), min_size=min_size, max_size=max_size).map("".join)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.integers(0, 280) | st.integers(0, 2100)), st.lists(st.sampled_from(["a", "\ufffd\ufffd"])))
def test_any_ids_stream_to_their_whole_decoding(tokenizer, ids, stop):
    reader = ReplyReader(tokenizer, Prompt([]), stop, 0)
    for token_id in ids:
        reader.push(token_id)
    reader.finish(is_cut=True)
    whole = tokenizer.decode(ids)
    cuts = [whole.index(string) for string in stop if string in whole]
    assert "".join(reader.text) == whole[: min(cuts, default=None)]
    assert reader.has_ended == bool(cuts)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(phrases(0, 25), st.lists(phrases(1, 3), max_size=3))
def test_each_token_shows_all_that_is_safe_and_no_more(tokenizer, text, stop):
    ids = encode(tokenizer, text)
    reader = ReplyReader(tokenizer, Prompt([]), stop, 0)
    for count, token_id in enumerate(ids, 1):
        reader.push(token_id)
        seen = tokenizer.decode(ids[:count]).rstrip("\ufffd")
        cuts = [seen.index(string) for string in stop if string in seen]
        assert reader.has_ended == bool(cuts)
        if cuts:
            reader.finish(is_cut=False)
            assert "".join(reader.text) == seen[: min(cuts)]
            assert seen[min(cuts) :].startswith(reader.stops.found)
            return
        unsafe = [i for i in range(len(seen)) if any(string.startswith(seen[i:]) for string in stop)]
        assert "".join(reader.text) == seen[: min(unsafe, default=None)]
    reader.finish(is_cut=True)
    assert "".join(reader.text) == text


def test_an_output_continues_its_prompt(tokenizer):
    prompt = encode(tokenizer, "ab")
    output = encode(tokenizer, "ab the 👋")[len(prompt) :]
    stream = TextStream(tokenizer, prompt_ids=prompt)
    assert "".join(map(stream.push, output)) == " the 👋"


def test_half_a_character_is_held_until_the_end(tokenizer):
    stream = TextStream(tokenizer)
    assert "".join(map(stream.push, encode(tokenizer, "a👋")[:-1])) == "a"
    assert stream.finish() == "\ufffd"


def test_a_run_of_replacement_characters_is_not_held_back(tokenizer):
    stream = TextStream(tokenizer)
    assert "".join(map(stream.push, encode(tokenizer, "\ufffd" * 5000))) == "\ufffd" * 5000
