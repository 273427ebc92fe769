"""Kimi's tokenizer against tiktoken, and the chat format of Kimi K3."""

import base64
import json

import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st

from outrider.checkpoints.vocabulary import byte_alphabet
from outrider.errors import CheckpointError, RequestError
from outrider.text import ChatTemplate, Tokenizer, end_token_ids
from tests.checkpoints.gguf_vocabularies import TEXTS, UNMERGED, byte_level_merges
from tests.support import FIXTURES

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _ENDING = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = (  # the one that Moonshot's tokenizer class gives to tiktoken
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIAL = ["[BOS]", "[EOS]", "<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>", "<|im_end|>"]
CHATS = json.loads((FIXTURES / "kimi-k3-chats.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def ranks():
    alphabet = byte_alphabet()
    tokens = dict.fromkeys([*alphabet, *map("".join, byte_level_merges()), UNMERGED])
    return {bytes(alphabet[character] for character in token): rank for rank, token in enumerate(tokens)}


@pytest.fixture(scope="module")
def files(ranks):
    added = {len(ranks) + i: {"content": token, "special": True} for i, token in enumerate(SPECIAL)}
    return {
        "config.json": {"model_type": "kimi_k3"},
        "tiktoken.model": b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items()),
        "tokenizer_config.json": {"added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]"},
        "tokenization_kimi.py": "raise SystemExit('a checkpoint's code must never run')",
    }


@pytest.fixture(scope="module")
def kimi(make_checkpoint, files):
    return make_checkpoint(files)


def test_ids_and_text_are_tiktokens(kimi, ranks):
    names = [*SPECIAL, *(f"<|reserved_token_{len(ranks) + i}|>" for i in range(len(SPECIAL), 256))]
    special = {name: len(ranks) + i for i, name in enumerate(names)}
    theirs = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)
    ours = Tokenizer.load(kimi)
    assert ours.size == theirs.n_vocab

    def check(text):
        ids = theirs.encode(text, allowed_special="all")
        assert ours.encode(text) == ids
        assert ours.decode(ids) == text

    for text in (*TEXTS, names[-1]):
        check(text)
    given(st.lists(st.sampled_from(TEXTS) | st.text(st.characters(max_codepoint=0x52F))).map("".join))(check)()


def test_a_turn_ends_at_the_end_of_the_message_and_not_of_a_part(kimi, ranks):
    ends = end_token_ids(kimi, Tokenizer.load(kimi), ChatTemplate.load(kimi))
    assert {SPECIAL[i - len(ranks)] for i in ends} == {"[EOS]", "<|end_of_msg|>"}


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda data: data + b"not base64\n", r"line \d+ is not a token"),
        (lambda data: data.partition(b"\n")[2], "every byte, and each id once"),
        (lambda data: b"\n".join(data.split(b"\n")[:400]), "damaged or incomplete"),
    ],
)
def test_a_damaged_file(make_checkpoint, files, change, fault):
    with pytest.raises(CheckpointError, match=fault):
        Tokenizer.load(make_checkpoint(files | {"tiktoken.model": change(files["tiktoken.model"])}))


def test_the_special_tokens_must_be_named(make_checkpoint, files):
    with pytest.raises(CheckpointError, match=r"tokenizer_config\.json is missing or incomplete"):
        Tokenizer.load(make_checkpoint(files | {"tokenizer_config.json": {}}))


@pytest.mark.parametrize("chat", CHATS, ids=lambda chat: chat["name"])
def test_k3_chats_are_those_of_llama_cpps_template(kimi, chat):
    assert ChatTemplate.load(kimi).render(**chat["request"]) == chat["prompt"]


def test_k3_takes_the_usual_switch_for_thinking(kimi):
    prompt = ChatTemplate.load(kimi).render(**CHATS[0]["request"], template_kwargs={"enable_thinking": False})
    assert prompt.endswith("<|open|>response<|sep|>")
    assert "think" not in prompt


@pytest.mark.parametrize("options", [{"thinking_effort": "medium"}, {"tool_choice": "none"}, {"response_format": {}}])
def test_k3_refuses_what_it_cannot_render(kimi, options):
    with pytest.raises(RequestError, match=next(iter(options))):
        ChatTemplate.load(kimi).render(**CHATS[0]["request"], template_kwargs=options)
