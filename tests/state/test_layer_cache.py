import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from xxhash import xxh3_64_intdigest

from outrider import OutriderError
from outrider.state import GdnState, GqaKv, KdaState, LayerCache, MlaKv

ARRAYS = arrays(st.sampled_from(["f4", "f2", "u2", "i1"]), array_shapes(max_dims=4, min_side=0, max_side=3))
BLOB = GqaKv(np.ones((2, 1, 3), "i1"), np.ones((2, 1, 3), "i1"), np.ones((2, 1), "f4")).to_bytes()


@given(st.sampled_from([GdnState, KdaState, GqaKv, MlaKv]), ARRAYS, ARRAYS)
def test_a_layer_comes_back_as_its_own_kind(kind, first, second):
    layer = LayerCache.from_bytes(kind(first, second.T).to_bytes())
    assert type(layer) is kind
    for ours, theirs in zip(vars(layer).values(), (first, second.T), strict=False):
        assert (ours.dtype, ours.shape, ours.tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes())


def test_the_bytes_are_as_documented():
    conv = struct.pack("<II4Q2f", 0, 2, 1, 2, 0, 0, 1.5, -2)
    recurrent = struct.pack("<II4QH", 2, 3, 1, 1, 1, 0, 7)
    body = b"OUTR\1\0\0\0KDA \2\0\0\0" + struct.pack("<2Q", len(conv), len(recurrent)) + conv + recurrent
    layer = KdaState(np.array([[1.5, -2]], "f4"), np.array([[[7]]], "u2"))
    assert layer.to_bytes() == body + struct.pack("<Q", xxh3_64_intdigest(body))


def test_every_flipped_bit_and_every_cut_is_refused():
    flipped = [(int.from_bytes(BLOB) ^ 1 << bit).to_bytes(len(BLOB)) for bit in range(8 * len(BLOB))]
    for blob in [*flipped, *(BLOB[:end] for end in range(len(BLOB))), BLOB + b"\0", None, "text"]:
        with pytest.raises(OutriderError, match="blob"):
            LayerCache.from_bytes(blob)


@settings(max_examples=1500)
@given(st.lists(st.tuples(st.integers(0, len(BLOB) - 9), st.sampled_from([0, 1, 4, 127, 255]) | st.integers(0, 255))))
def test_a_forged_blob_with_a_right_checksum_is_refused_or_read_as_it_is(edits):
    body = bytearray(BLOB[:-8])
    for place, value in edits:
        body[place] = value
    blob = bytes(body) + struct.pack("<Q", xxh3_64_intdigest(body))
    tracemalloc.start()
    try:
        assert LayerCache.from_bytes(blob).to_bytes() == blob
    except OutriderError:
        pass
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 1 << 20


def test_a_kind_reads_only_its_own_blobs():
    with pytest.raises(OutriderError, match="holds 'GQA ', not 'GDN '"):
        GdnState.from_bytes(BLOB)


@pytest.mark.parametrize("bad", [None, [1.0], np.ones(2), np.ones((), "f4")])
def test_a_layer_takes_only_arrays_that_it_can_store(bad):
    with pytest.raises(OutriderError, match=r"GdnState\.conv must be"):
        GdnState(bad, np.ones(1, "f4"))
