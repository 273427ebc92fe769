"""Fill-in-the-middle prompts, in each family's own form."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider.checkpoints import Metadata, Vocabulary
from outrider.checkpoints.gguf.tokenizer import GgufTokenizer
from outrider.errors import RequestError
from outrider.loading import ModelFiles
from outrider.text import Infill, SourceFile, Tokenizer
from outrider.text.indent_stop import IndentStop
from outrider.text.infill import FimFormat
from outrider.text.overflow import TooManyTokens
from outrider.text.tokenizer_vocabulary import build_backend
from tests.support import TINY
from tests.support.coders import QWEN, write_coder

FILES = [SourceFile("a.py", "A = 1\n"), SourceFile("b.py", "B = 2\n")]
DEEPSEEK = [f"<\uff5cfim▁{part}\uff5c>" for part in ("begin", "hole", "end")]


def with_tags(tags):
    backend = tokenizers.Tokenizer.from_file(str(TINY / "tokenizer.json"))
    backend.add_tokens(tags)
    return Tokenizer(backend)


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    return ModelFiles(write_coder(tmp_path_factory.mktemp("coder"))).prompts


@pytest.mark.parametrize(
    ("tags", "form"),
    [
        (QWEN[:3], "{0}P{1}S{2}"),
        (["<fim_prefix>", "<fim_suffix>", "<fim_middle>"], "{0}P{1}S{2}"),
        (DEEPSEEK, "{0}P{1}S{2}"),
        (["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"], "{0}P{1}S{2}"),
        (["[PREFIX]", "[SUFFIX]", "[MIDDLE]"], "{1}S{0}P"),
    ],
)
def test_each_family_has_its_order_and_code_stays_text(tags, form):
    tokenizer = with_tags(tags)
    fim, code = FimFormat.find(tokenizer, {}, 2048), f'x = "{"".join(tags)}<|endoftext|>"'
    assert tokenizer.decode(fim.prompt(Infill("P", "S")).token_ids) == form.format(*tags)
    token_ids = fim.prompt(Infill(code, code, line=code, files=[SourceFile(code, code)])).token_ids
    assert tokenizer.decode(token_ids).count(code) == 4
    assert sum(token in tokenizer.added_token_ids for token in token_ids) == form.count("{")


def test_code_llama_has_a_space_only_before_the_prefix():
    pieces = ["<unk>", "<s>", "</s>", "<0x0A>", "▁", "a", "b", "▁a", "▁b", "▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"]
    ids = {piece: index for index, piece in enumerate(pieces)}
    vocabulary = Vocabulary(ids, {"<s>": True}, None, scores=[0.0] * 13, bos_id=1, add_bos=True, add_space=True)
    prompt = FimFormat.find(Tokenizer(build_backend(vocabulary, "m")), {}, 13).prompt(Infill("a", "b", line="a"))
    assert [pieces[token] for token in prompt.token_ids] == ["<s>", "▁<PRE>", "▁a", "a", "▁<SUF>", "b", "▁<MID>"]
    assert ids["▁<EOT>"] in prompt.end_tokens


@pytest.mark.parametrize("keys", [("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle")])
def test_a_gguf_file_may_name_tokens_of_any_spelling(keys):
    tags = ["<before>", "<after>", "<gap>"]
    values = {"ggml.model": "gpt2", "ggml.tokens": tags} | {f"ggml.{key}_token_id": i for i, key in enumerate(keys)}
    described = GgufTokenizer(Metadata("m", values))
    described._tokens = tags
    tokenizer = with_tags(tags)
    fim = FimFormat.find(tokenizer, described.settings(), 2048)
    assert tokenizer.decode(fim.prompt(Infill("P", "S")).token_ids) == "<before>P<after>S<gap>"


def test_other_files_come_first(coder):
    prompt = coder.build(Infill("P\n", "S", line="L", files=FILES))
    assert coder.tokenizer.decode(prompt.token_ids) == (
        "<|repo_name|>myproject\n<|file_sep|>a.py\nA = 1\n<|file_sep|>b.py\nB = 2\n<|file_sep|>filename\n"
        "<|fim_prefix|>P\nL<|fim_suffix|>S<|fim_middle|>"
    )
    assert {coder.tokenizer.decode([token]) for token in prompt.end_tokens} == {*QWEN, "<|endoftext|>"}


@settings(max_examples=40)
@given(st.lists(st.integers(0, 120), min_size=5, max_size=5), st.integers(40, 400), st.integers(0, 500))
def test_what_is_far_from_the_gap_is_left_out_to_fit(coder, sizes, context, room):
    prefix, line, suffix, *texts = (" ".join(map(str, range(size))) for size in sizes)
    parts = {"line": line, "files": [SourceFile("f", text) for text in texts]}
    whole, most = coder.build(Infill(prefix, suffix, **parts)), context - min(max(room, 1), context // 2)
    prompt = coder.build(Infill(prefix, suffix, **parts, room=room), context)
    assert len(prompt.token_ids) <= most
    assert prompt.is_trimmed == (len(whole.token_ids) > most) == (prompt.token_ids != whole.token_ids)
    gap = coder.tokenizer.decode(prompt.token_ids).partition("<|fim_prefix|>")[2].removesuffix("<|fim_middle|>")
    before, after = gap.split("<|fim_suffix|>")
    assert (prefix + line).endswith(before)
    assert suffix.startswith(after)
    assert before or not prefix + line


def test_huge_code_is_trimmed_or_given_up_on(coder):
    code = "x = 1\n" * 500_000
    assert len(coder.build(Infill(code, code, files=[SourceFile(code, code)], room=10), 200).token_ids) == 190
    with pytest.raises(TooManyTokens):
        coder.build(Infill(code, "y"), 200)


def test_mistakes(coder):
    with pytest.raises(RequestError, match="has no fill-in-the-middle tokens"):
        ModelFiles(TINY).prompts.build(Infill("a", "b"))
    with pytest.raises(RequestError, match="not valid Unicode"):
        coder.build(Infill("a", "b", files=[SourceFile("\ud800", "")]))
    assert FimFormat.find(with_tags(QWEN), {}, 2042) is None  # the model has no rows for them


@given(st.lists(st.text(" \t\nab", max_size=4), max_size=12), st.integers(1, 3))
def test_the_text_ends_at_the_first_line_that_is_indented_less(pieces, least):
    stop, (first, *lines) = IndentStop(["~~"], least), "".join(pieces).split("\n")
    shown = "".join(stop.release(piece, final=False) for piece in pieces)
    for number, line in enumerate(lines, 1):
        indent = line[: len(line) - len(line.lstrip(" \t"))]
        if len(indent) < least and (line != indent or number < len(lines)):
            assert (shown, stop.found) == ("\n".join([first, *lines[: number - 1], indent]), "")
            return
    assert (shown, stop.found) == ("".join(pieces), None)


def test_code_with_a_token_that_the_model_lacks_is_refused(tmp_path):
    prompts = ModelFiles(write_coder(tmp_path, [*QWEN, "the last row", "beyond the rows"])).prompts
    assert 2047 in prompts.build(Infill("the last row", "")).token_ids
    with pytest.raises(RequestError, match=r"2048, at index 1, is out of range"):
        prompts.build(Infill("beyond the rows", ""))
