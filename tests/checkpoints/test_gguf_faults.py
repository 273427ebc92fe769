"""A GGUF file that is damaged, or needs what is not implemented, is refused by name."""

import struct

import numpy as np
import pytest

from outrider import load_circuit
from outrider.checkpoints.gguf import header
from outrider.errors import CheckpointError
from outrider.models import open_checkpoint
from outrider.text import ChatTemplate, Tokenizer
from tests.checkpoints.gguf_cases import convert, our_logits, write_gguf

TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "qwen2",
    "tokenizer.ggml.tokens": ["a", "b", "ab", "<end>"],
    "tokenizer.ggml.token_type": [1, 1, 1, 3],
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.eos_token_id": 3,
    "tokenizer.chat_template": "{{ eos_token }}",
}


@pytest.fixture
def file(source, tmp_path):
    keys, tensors = convert(source("qwen35"))
    return write_gguf(tmp_path / "model.gguf", keys | TOKENIZER, tensors, "Q8_0")


def load_all(file):
    checkpoint = open_checkpoint(file)
    load_circuit(file)
    ChatTemplate.load(checkpoint)
    if checkpoint.has_tokenizer:
        Tokenizer.load(checkpoint).encode("ab")
    with checkpoint.open_tensors() as store:
        return [store.read(name) for name in store.names]


def test_a_file_cut_anywhere_is_truncated(file):
    whole = file.read_bytes()
    for size in [*range(0, 5000, 37), len(whole) // 2, len(whole) - 40]:
        file.write_bytes(whole[:size])
        with pytest.raises(CheckpointError, match=r"model\.gguf is truncated"):
            open_checkpoint(file)


def test_a_file_cut_after_it_was_opened(file):
    checkpoint = open_checkpoint(file)
    file.write_bytes(file.read_bytes()[:-1000])
    with pytest.raises(CheckpointError, match="is truncated: tensor"):
        checkpoint.open_tensors()


def test_a_header_of_many_reads(file, monkeypatch):
    expected = open_checkpoint(file)
    monkeypatch.setattr(header, "_CHUNK_BYTES", 7)
    found = open_checkpoint(file)
    assert (found.config, found.read_vocabulary()) == (expected.config, expected.read_vocabulary())


def test_a_changed_byte_of_the_header_never_gives_a_traceback(file):
    whole, rng, num_refused = file.read_bytes(), np.random.default_rng(0), 0
    header_bytes = min(tensor.start for tensor in open_checkpoint(file).headers[0].tensors)
    for _ in range(400):
        damaged = bytearray(whole)
        damaged[rng.integers(rng.choice([1500, header_bytes]))] = rng.choice([0, 1, 6, 9, 127, 255])
        file.write_bytes(damaged)
        try:
            load_all(file)
        except CheckpointError:
            num_refused += 1
    assert num_refused > 250


@pytest.mark.parametrize(
    ("opening", "fault"),
    [
        (b"<!DOCTYPE html>", "is not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"GGUF\1\0\0\0", "GGUF version 1"),
        (b"GGUF\0\0\0\3", "big-endian"),
        (b"GGUF\3\0\0\0" + b"\xff" * 8, "impossible count"),
    ],
)
def test_other_formats(file, opening, fault):
    file.write_bytes(opening + file.read_bytes()[len(opening) :])
    with pytest.raises(CheckpointError, match=fault):
        open_checkpoint(file)


@pytest.mark.parametrize(
    ("code", "fault"), [(133, "has the unknown type 133"), (16, "impossible for IQ2_XXS"), (24, "has the type I8")]
)
def test_tensor_types(file, code, fault):
    data = bytearray(file.read_bytes())
    struct.pack_into("<I", data, data.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 16, code)
    file.write_bytes(data)
    with pytest.raises(CheckpointError, match=rf"'token_embd\.weight'.*{fault}"):
        open_checkpoint(file)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama", "general.architecture", "gemma2"),
        ("llama", "general.type", "adapter"),
        ("llama", "prism.hadamard.version", 1),
        ("llama", "llama.expert_count", 8),
        ("llama", "llama.attention.sliding_window", 4096),
        ("llama", "llama.attention.causal", False),
        ("llama", "llama.attention.head_count", [4, 2]),
        ("llama", "llama.attention.value_length", 16),
        ("llama", "llama.rope.dimension_count", 16),
        ("llama", "llama.rope.scaling.type", "ntk"),
        ("llama", "llama.block_count", None),
        ("qwen3-yarn", "qwen3.pooling_type", 5),
        ("qwen3-yarn", "qwen3.rope.scaling.yarn_log_multiplier", 0.1),
        ("qwen3-moe", "qwen3moe.expert_weights_norm", False),
        ("qwen35", "qwen35.nextn_predict_layers", 2),
        ("qwen35", "qwen35.ssm.time_step_rank", 5),
        ("qwen35-moe", "qwen35moe.expert_gating_func", 2),
        ("kimi-linear", "kimi-linear.expert_gating_func", 1),
        ("kimi-k3", "kimi-k3.attention.indexer.top_k", 16),
        ("glm", "deepseek2.expert_gating_func", 1),
        ("glm", "deepseek2.expert_gating_func", None),
        ("gemma4", "gemma4.attention.sliding_window_pattern", [True] * 4),
        ("gemma4", "gemma4.attention.head_count_kv", [2, 2]),
        ("lfm2", "lfm2.attention.sliding_window", 128),
        ("granite", "granite.rope.scaling.finetuned", False),
        ("nemotron", "nemotron_h_moe.expert_feed_forward_length", [0, 32, 0, 64]),
        ("qwen4", "qwen4exp.ple.layers", [0, 2]),
        ("glm", "deepseek2.rope.scaling.type", "yarn"),
        ("ministral3", "mistral3.expert_count", 8),
        ("phi3", "phi3.rope.scaling.type", "yarn"),
        ("smollm3", "smollm3.attention.rope_pattern", [True]),
        ("llama", "tokenizer.ggml.model", "t5"),
        ("llama", "tokenizer.ggml.pre", "chameleon"),
        ("llama", "tokenizer.ggml.token_type", [1]),
        ("llama", "tokenizer.ggml.merges", None),
        ("llama", "tokenizer.ggml.normalizer.lowercase", True),
    ],
)
def test_metadata_is_refused_by_its_key(source, tmp_path, name, key, value):
    keys, tensors = convert(source(name))
    file = write_gguf(tmp_path / "model.gguf", keys | TOKENIZER | {key: value}, tensors)
    with pytest.raises(CheckpointError, match=key):
        load_all(file)


@pytest.mark.parametrize(
    ("name", "shape", "fault"),
    [
        ("output.bias", (59,), "does not implement"),
        ("blk.1.ffn_up.weight", None, "is missing"),
        ("blk.1.ffn_up.weight", (95, 64), r"has shape \[95, 64\]"),
        ("blk.1.attn_k.weight", (16, 64), r"has shape \[16, 64\]"),
    ],
)
def test_a_tensor_is_refused_by_its_name(source, tmp_path, name, shape, fault):
    keys, tensors = convert(source("qwen2"))
    tensors.pop(name, None)
    file = write_gguf(tmp_path / "model.gguf", keys, tensors | ({name: np.ones(shape, np.float32)} if shape else {}))
    with pytest.raises(CheckpointError, match=f"'{name}'.* {fault}"):
        our_logits(file)


def test_a_split_model_needs_all_its_parts_under_their_names(source, tmp_path):
    write_gguf(tmp_path / "model.gguf", *convert(source("qwen2")), split_max_tensors=20)
    first, second = sorted(tmp_path.iterdir())
    second.rename(tmp_path / "renamed.gguf")
    with pytest.raises(CheckpointError, match=f"{second.name} is missing"):
        open_checkpoint(first)
    with pytest.raises(CheckpointError, match=r"renamed\.gguf is part 2 of 2"):
        open_checkpoint(tmp_path / "renamed.gguf")
    with pytest.raises(CheckpointError, match=rf"several GGUF files.*{first.name}, renamed\.gguf"):
        open_checkpoint(tmp_path)
