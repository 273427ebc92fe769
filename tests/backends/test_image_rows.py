"""Rows that bring their own embedding or RoPE positions, or that see later keys, on every backend."""

from itertools import pairwise

import numpy as np
import pytest
from safetensors.numpy import load_file

from outrider.backends import Batch, Chunk, Logits
from outrider.circuit import FORWARD
from outrider.runner.fingerprint import fingerprint
from tests.support.blocks import BLOCKS, DIM, KV, _qkv, write_blocks
from tests.support.on_gpu import ON_GPU, needs_gpu
from tests.support.stepping import open_service

OPTIONS = {"weights": "f32", "kv_cache_dtype": "f32", "max_context": 320, "prefill_chunk": 100, "max_seqs": 2}
OPTIONS |= {"speculate": "off", "prefix_cache": False}
TOKENS = np.random.default_rng(0).integers(3, 200, 290).tolist()
CUTS = (0, 100, 200, 290)
IMAGES = (range(10, 70), range(230, 290))  # longer than the window; across a span of keys, and to its chunk's end


def image_block(window, *, sees=True):
    def build(c, x, w):
        q, k, v = _qkv(c, x, w)
        angles = c.rope_angles([1, 0.5, 0.2, 0.1], 1, axes=(0, 1, 2, 1) * sees)
        kv = c.store_kv(c.rope(k, angles, DIM), v, DIM, layer=w, storage=KV, window=window)
        return c.attend(c.rope(q, angles, DIM), kv, bidirectional=sees)

    return build


@pytest.fixture
def model(monkeypatch, tmp_path):
    monkeypatch.setitem(BLOCKS, "ring", image_block(40))
    monkeypatch.setitem(BLOCKS, "paged", image_block(None))
    return write_blocks(monkeypatch, tmp_path, ["ring", "paged"])


def logits(service, tokens=TOKENS, *, embeddings=None, positions=None, images=(), last_only=False):
    """`embeddings` has a row for every token, of which the images take theirs. Another chunk leads each step."""
    outputs = []
    for start, end in pairwise(CUTS):
        own = [rows for rows in IMAGES if start <= rows.start < end]
        runs = [] if embeddings is None else [(rows.start - start, embeddings[rows]) for rows in own]
        places = None if positions is None else positions[start:end]
        chunk = Chunk(tokens[start:end], start, 0, range(10), start, end, runs, places, [r for r in images if r in own])
        outputs.append(np.empty((3 if last_only else end - start, 203), np.float32))
        batch = Batch(
            [Chunk([5], 0, 1, [10], 0, 1), chunk], [None, Logits(outputs[-1])], needs_all_hidden=not last_only
        )
        service.engine.runner.step(batch)
    return np.vstack(outputs)


def with_images(service, **more):
    random = np.random.default_rng(1)
    embeddings = random.normal(size=(290, service.plan.circuit.width)).astype(np.float32)
    positions = random.integers(0, 400, (290, 3), np.int32)
    return logits(service, embeddings=embeddings, positions=positions, images=IMAGES, **more)


@pytest.mark.kernels
def test_rows_that_bring_what_text_would_have_keep_its_bits(model, isa):
    table = load_file(model / "model.safetensors")["model.embed_tokens.weight"]
    blanked = [0 if any(at in rows for rows in IMAGES) else token for at, token in enumerate(TOKENS)]
    positions = np.arange(290, dtype=np.int32)[:, None].repeat(3, 1)
    with open_service(model, **OPTIONS) as service:
        found = logits(service, blanked, embeddings=table[TOKENS], positions=positions)
        np.testing.assert_array_equal(found, logits(service))


@pytest.mark.kernels
def test_a_row_sees_ahead_only_within_its_image(model, isa):
    changed = [*TOKENS[:69], 0, *TOKENS[70:]]
    with open_service(model, **OPTIONS) as service:
        differs = (logits(service, images=IMAGES) != logits(service, changed, images=IMAGES)).any(1)
        assert differs[:70].tolist() == [False] * 10 + [True] * 60
        np.testing.assert_array_equal(with_images(service, last_only=True)[-3:], with_images(service)[-3:])


def test_torch_agrees(model):
    with open_service(model, **OPTIONS) as native, open_service(model, **OPTIONS, backend="torch") as torch:
        np.testing.assert_allclose(with_images(torch), with_images(native), rtol=0, atol=1e-4)


@needs_gpu
def test_a_gpu_has_the_same_bits(model):
    with open_service(model, **OPTIONS, arithmetic="universal") as cpu, open_service(model, **OPTIONS | ON_GPU) as gpu:
        assert not gpu.plan.cpu_work
        np.testing.assert_array_equal(with_images(gpu), with_images(cpu))


def test_being_ready_for_images_changes_no_fingerprint(model, monkeypatch):
    def found():
        with open_service(model, **OPTIONS) as service:
            return fingerprint(service.engine.runner, service.plan.circuit.graphs[FORWARD])

    ready = found()
    monkeypatch.setitem(BLOCKS, "ring", image_block(40, sees=False))
    assert found() == ready


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"embeddings": [(2, np.zeros((3, 1), np.float32))]}, "outside their chunk"),
        ({"embeddings": [(0, np.zeros((3, 1), np.float32))]}, "wrong width"),
        ({"positions": np.zeros((3, 3), np.int32)}, "do not match"),
        ({"positions": np.full((4, 3), -1, np.int32)}, "out of range"),
        ({"bidirectional": [range(2, 5)]}, "must end within"),
    ],
)
def test_a_chunk_that_does_not_hold_together_is_refused(model, fields, error):
    with open_service(model, **OPTIONS) as service, pytest.raises(ValueError, match=error):
        service.engine.runner.step(Batch([Chunk(TOKENS[:4], 0, 0, [0], 0, 4, **fields)]))
