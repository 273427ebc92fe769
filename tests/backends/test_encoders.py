"""Graphs with no state: each op against its equation, and an item's bits against its batch, threads and kernel set."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from outrider.backends import EncoderWorkload
from outrider.backends.native._native import usable_isas
from outrider.backends.registry import BACKENDS, plan_encoder
from outrider.checkpoints.safetensors_store import SafetensorsStore
from outrider.circuit import CircuitBuilder, Weight, Weights

pytestmark = pytest.mark.kernels

MOST_ROWS, WIDTH = 700, 37
FREQUENCIES, AXES = (1.0, 0.3, 1.0, 0.3), (0, 0, 1, 1)
# Query heads, KV heads, and their size.
SHAPES = {"gqa": (4, 2, 72), "mqa": (2, 1, 32), "odd": (3, 3, 5), "tiny": (1, 1, 2)}
RANDOM = np.random.default_rng(0)
TENSORS = {
    "norm.weight": RANDOM.normal(size=WIDTH),
    "norm.bias": RANDOM.normal(size=WIDTH),
    "low": np.array([-0.5]),
    "high": np.array([0.75]),
    "table": RANDOM.normal(size=(9, WIDTH)),
}


def _graphs():
    c = CircuitBuilder()
    x, places = c.given("x", WIDTH), c.given("places", 2)
    outputs = {
        "layer_norm": c.layer_norm(x, Weights("norm"), 1e-5),
        "gelu": c.gelu(x),
        "exact_gelu": c.gelu(x, exact=True),
        "clamp": c.clamp(x, Weight("low", (1,)), Weight("high", (1,))),
        "look_up": c.look_up(Weight("table", (9, WIDTH)), c.split(places, 1)[0]),
        "angles": c.angles(places, FREQUENCIES, AXES),
    }
    for name, (heads, kv_heads, dim) in SHAPES.items():
        q, k, v = c.split(c.given(name, (heads + 2 * kv_heads) * dim), heads * dim, *[kv_heads * dim] * 2)
        outputs[name] = c.item_attention(q, k, v, dim)
    return {name: (c.graph(output), MOST_ROWS) for name, output in outputs.items()}


@pytest.fixture(scope="module")
def open_encoder(tmp_path_factory):
    folder, graphs = tmp_path_factory.mktemp("encoder"), _graphs()
    save_file({name: values.astype(np.float32) for name, values in TENSORS.items()}, folder / "model.safetensors")

    def load(weights="f32", threads=1, arithmetic="native", backend="native"):
        with SafetensorsStore(folder) as store:
            opened = BACKENDS[backend].open("cpu", threads, arithmetic)
            return opened.load_encoder(EncoderWorkload(graphs, weights), store, lambda _: None)

    return load


def inputs(rows, seed=1):
    random = np.random.default_rng(seed)
    values = {name: 1.5 * random.normal(size=(rows, (h + 2 * kv) * dim)) for name, (h, kv, dim) in SHAPES.items()}
    values |= {"x": 1 + 4 * random.normal(size=(rows, WIDTH)), "places": random.integers(-2, 12, (rows, 2))}
    return {name: array.astype(np.float32) for name, array in values.items()}


def attention(qkv, heads, kv_heads, dim):
    q, k, v = np.split(qkv.reshape(len(qkv), -1, dim).transpose(1, 0, 2), [heads, heads + kv_heads])
    k, v = (x.repeat(heads // kv_heads, 0) for x in (k, v))
    scores = q @ k.transpose(0, 2, 1) / dim**0.5
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v).transpose(1, 0, 2).reshape(len(qkv), -1)


def equations(values, lengths):
    x, places = values["x"].astype(np.float64), values["places"]
    centred, angles = x - x.mean(1, keepdims=True), places[:, AXES] * FREQUENCIES
    expected = {
        "layer_norm": centred / np.sqrt(x.var(1, keepdims=True) + 1e-5) * TENSORS["norm.weight"] + TENSORS["norm.bias"],
        "gelu": x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
        "exact_gelu": x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
        "clamp": x.clip(-0.5, 0.75),
        "look_up": TENSORS["table"][places[:, 0].clip(0, 8).astype(int)],
        "angles": np.hstack([np.cos(angles), np.sin(angles)]),
    }
    for name, shape in SHAPES.items():
        items = np.split(values[name].astype(np.float64), np.cumsum(lengths)[:-1])
        expected[name] = np.vstack([attention(item, *shape) for item in items])
    return expected


def assert_follows_the_equations(encoder, attention_error):
    lengths = [1, 2, 17, 96, 97, 203, 33]
    values = inputs(sum(lengths))
    for name, expected in equations(values, lengths).items():
        error = attention_error if name in SHAPES else 1e-5
        np.testing.assert_allclose(encoder.run(name, lengths, values), expected, rtol=0, atol=error, err_msg=name)


@pytest.mark.parametrize(("weights", "attention_error"), [("f32", 2e-5), ("q8", 1e-2)])
def test_ops_follow_their_equations(open_encoder, isa, weights, attention_error):
    assert_follows_the_equations(open_encoder(weights), attention_error)


def test_torch_follows_them_too(open_encoder):
    pytest.importorskip("torch")
    assert_follows_the_equations(open_encoder(backend="torch"), 2e-5)


@pytest.mark.parametrize("weights", ["f32", "q8"])
def test_an_item_has_the_same_bits_in_any_batch(open_encoder, isa, weights):
    alone, together = open_encoder(weights), open_encoder(weights, threads=3)

    @settings(max_examples=8)
    @given(st.lists(st.integers(1, 130), min_size=2, max_size=5), st.sampled_from(list(SHAPES)))
    def check(lengths, name):
        values = inputs(sum(lengths))[name]
        items = np.split(values, np.cumsum(lengths)[:-1])
        expected = [alone.run(name, [len(item)], {name: item}).copy() for item in items]
        np.testing.assert_array_equal(together.run(name, lengths, {name: values}), np.vstack(expected))

    check()


@pytest.mark.parametrize("weights", ["f32", "q8"])
def test_universal_arithmetic_has_the_same_bits_on_every_kernel_set(open_encoder, monkeypatch, weights):
    lengths, results = [5, 131, 40], []
    for isa in usable_isas():
        monkeypatch.setenv("OUTRIDER_ISA", isa)
        encoder, values = open_encoder(weights, arithmetic="universal"), inputs(sum(lengths))
        results.append([encoder.run(name, lengths, values).tobytes() for name in _graphs()])
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize("weights", ["f32", "q8"])
@pytest.mark.parametrize("column", [0, 4 * 72, 6 * 72], ids=["q", "k", "v"])
def test_a_nan_shows_in_its_own_item_and_no_other(open_encoder, isa, weights, column):
    values = inputs(30)
    values["gqa"][12, column] = np.nan
    out = open_encoder(weights).run("gqa", [10, 10, 10], values)
    assert [bool(np.isnan(item).any()) for item in np.split(out, 3)] == [False, True, False]


def test_the_plan_needs_no_weights():
    layout = plan_encoder(EncoderWorkload(_graphs(), "q8"), "cuda")
    assert layout.weights_bytes >= 4 * sum(values.size for values in TENSORS.values())
    assert layout.scratch_bytes >= 4 * MOST_ROWS * 8 * 72
