"""A damaged file of a coded type ends in a clear error. Its bytes reach the kernels, so the sanitizers run this."""

import json
import os
import shutil
import struct

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from outrider import LLM, SamplingParams
from outrider.backends.native._native import Format
from outrider.doctor.random_data import F16_FIELDS
from outrider.doctor.random_gguf import CODED, VOCAB, write_hybrid
from outrider.errors import CheckpointError, RequestError
from outrider.loading import ModelFiles
from tests.backends.test_stored_weights import PROMPT, SMALL
from tests.support.random_model import write_random_model

pytestmark = pytest.mark.kernels

# A table, a dense matrix, one with its columns out of order, and a stack: each has kernels of its own.
TENSORS = ("token_embd", "blk.0.attn_qkv", "blk.0.ssm_out", "blk.1.ffn_down_exps")
NOT_FINITE = "its logits are not finite. The weights may be damaged"


@pytest.fixture(scope="module", params=[kind for kind in F16_FIELDS if Format[kind].is_coded])
def sound(tmp_path_factory, request):
    types = {name.split(".")[-1]: request.param for name in TENSORS}
    return write_hybrid(tmp_path_factory.mktemp("sound") / "model.gguf", types=CODED | types)


@pytest.fixture
def file(sound, tmp_path):
    return shutil.copy(sound, tmp_path / sound.name)


def tensor_of(file, name):
    return next(tensor for tensor in gguf.GGUFReader(file).tensors if tensor.name == f"{name}.weight")


def overwrite(file, offset, data):
    with file.open("r+b") as opened:
        opened.seek(offset)
        opened.write(data)


def generate(model):
    with LLM(model, **SMALL) as llm:
        return llm.generate(PROMPT[:9], SamplingParams(temperature=0, max_tokens=3, ignore_eos=True))[0].token_ids


@pytest.mark.parametrize("name", TENSORS)
def test_a_file_that_ends_in_a_tensor(sound, file, name):
    tensor, files = tensor_of(sound, name), ModelFiles(file)
    os.truncate(file, tensor.data_offset + tensor.n_bytes - 1)
    for attempt in (lambda: generate(file), lambda: files.open_tensors(None)):
        with pytest.raises(CheckpointError, match=rf"model\.gguf is truncated: tensor '{name}\.weight'.*download it"):
            attempt()


def test_a_width_that_is_no_whole_number_of_blocks(sound, file):
    tensor = tensor_of(sound, TENSORS[-1])
    overwrite(file, tensor.field.offset + 8 + len(tensor.name) + 4, struct.pack("<Q", 240))
    with pytest.raises(
        CheckpointError, match=rf"damaged: tensor '{tensor.name}'.*impossible for {tensor.tensor_type.name}"
    ):
        generate(file)


@pytest.mark.parametrize("name", TENSORS)
def test_spoilt_blocks_fail_the_request_unless_they_are_weights_too(isa, sound, file, name):
    """GGUF has no checksum, so damage shows only if it makes a scale or a sum that is not finite."""
    tensor = tensor_of(sound, name)
    overwrite(file, tensor.data_offset, np.random.default_rng(0).bytes(tensor.n_bytes))
    if tensor.tensor_type.name == "NVFP4":  # its scales are all finite, and small
        assert all(0 <= token < VOCAB for token in generate(file))
    else:
        with pytest.raises(RequestError, match=NOT_FINITE):
            generate(file)


@pytest.fixture
def mxfp4(tmp_path):
    """Writes a checkpoint whose LM head is MXFP4 safetensors, after a change to its two tensors."""

    def write(change):
        folder = write_random_model(tmp_path, "llama", hidden_size=64, vocab_size=VOCAB)
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] = {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}
        (folder / "config.json").write_text(json.dumps(config))
        tensors = load_file(folder / "model.safetensors")
        rows, columns = tensors.pop("lm_head.weight").shape
        codes = np.random.default_rng(0).integers(0, 256, (rows, columns // 2), np.uint8)
        head = change(codes, np.full((rows, columns // 32), 122, np.uint8))
        names = ("lm_head.weight_packed", "lm_head.weight_scale")
        save_file(tensors | dict(zip(names, head, strict=False)), folder / "model.safetensors")
        return folder

    return write


def test_mxfp4_safetensors_that_are_truncated(mxfp4):
    file = mxfp4(lambda codes, scales: (codes, scales)) / "model.safetensors"
    assert len(generate(file.parent)) == 3
    os.truncate(file, file.stat().st_size - 1)
    with pytest.raises(CheckpointError, match=r"model\.safetensors is truncated: tensor 'lm_head\.weight_"):
        generate(file.parent)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda codes, scales: (codes,), "has no 'lm_head.weight_scale'"),
        (lambda codes, scales: (codes, scales[1:]), "calls for scales of shape"),
        (lambda codes, scales: (codes, scales.astype(np.int32)), "is I32 of shape"),
        (lambda codes, scales: (codes[1:], scales[1:]), "config.json calls for"),
        (lambda codes, scales: (codes[:, 1:].copy(), scales), "config.json calls for"),
    ],
)
def test_mxfp4_safetensors_whose_tensors_do_not_agree(mxfp4, change, fault):
    with pytest.raises(CheckpointError, match=fault):
        generate(mxfp4(change))


def test_mxfp4_safetensors_whose_scales_are_not_numbers(isa, mxfp4):
    with pytest.raises(RequestError, match=NOT_FINITE):
        generate(mxfp4(lambda codes, scales: (codes, np.full_like(scales, 255))))
