"""Sizes worked out from the fixture's config: three Gated DeltaNet layers, one attention layer and an MTP head."""

import shutil

import pytest

from outrider import OutriderError, load_circuit
from outrider.state import KvInputs, StateDtype, StateInputs, VerifyInputs, plan_state
from tests.support import TINY

FORMATS = {"kv_cache_dtype": StateDtype.F16, "ssm_h_storage": StateDtype.F32}
KV = KvInputs(blocks=1024, block_size=16)
VERIFY = VerifyInputs(slots=8, max_draft_tokens=4)
CONV_CHANNELS = 2 * 64 + 2 * 64 + 4 * 64  # q, k and v


def sizes(model=TINY, formats=FORMATS, slots=8, **parts):
    plan = plan_state(load_circuit(model), StateInputs(formats=formats, slots=slots, **parts))
    assert plan.total_bytes == sum(item.bytes for item in plan.items)
    return {item.name: item.bytes for item in plan.items}


def test_the_documented_example_needs_only_the_config(tmp_path):
    shutil.copy(TINY / "config.json", tmp_path)
    assert sizes(tmp_path, verify=VERIFY, kv=KV, draft_kv=None) == {
        "kv": 1024 * 16 * 2 * 2 * 64 * 2,  # tokens, K and V, heads, head_dim, f16
        "recurrent": 8 * 3 * 4 * 64 * 64 * 4,  # slots, layers, heads, key_dim, value_dim, f32
        "conv": 8 * 3 * 3 * CONV_CHANNELS * 4,  # slots, layers, all taps but one
        "verify": 8 * 3 * 5 * (4 * (64 + 64 + 1) + CONV_CHANNELS) * 4,  # slots, layers, rows
        "verify_hidden": 8 * 6 * 256 * 4,
    }


@pytest.mark.parametrize(("dtype", "head_bytes"), [(StateDtype.F32, 256), (StateDtype.F16, 128), (StateDtype.Q8, 68)])
def test_kv_formats_apply_to_the_draft_too(dtype, head_bytes):
    found = sizes(formats=FORMATS | {"kv_cache_dtype": dtype}, kv=KV, draft_kv=KvInputs(blocks=3, block_size=32))
    assert (found["kv"], found["draft_kv"]) == (1024 * 16 * 4 * head_bytes, 3 * 32 * 4 * head_bytes)


def test_bf16_halves_the_recurrent_matrix_and_nothing_else():
    wide = sizes(verify=VERIFY, kv=KV)
    narrow = sizes(formats=FORMATS | {"ssm_h_storage": StateDtype.BF16}, verify=VERIFY, kv=KV)
    assert narrow == wide | {"recurrent": wide["recurrent"] // 2}


def test_a_part_that_is_none_is_left_out():
    assert set(sizes(verify=None, kv=None, draft_kv=None)) == {"recurrent", "conv"}
    assert set(sizes(draft_kv=KV)) == {"recurrent", "conv", "draft_kv"}


def test_a_llama_has_only_kv(random_models):
    found = sizes(random_models["llama"], {"kv_cache_dtype": StateDtype.F16}, verify=VERIFY, kv=KV, draft_kv=KV)
    assert found == {"kv": 1024 * 16 * 2 * 2 * 2 * 24 * 2}


@pytest.mark.parametrize("key", FORMATS)
def test_a_missing_or_unsuitable_format_is_named(key):
    others = {name: dtype for name, dtype in FORMATS.items() if name != key}
    unsuitable = StateDtype.BF16 if key == "kv_cache_dtype" else StateDtype.Q8
    for formats in (others, others | {key: unsuitable}, others | {key: None}):
        with pytest.raises(OutriderError, match=key):
            sizes(formats=formats, kv=KV)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: KvInputs(blocks=-1, block_size=16), "blocks"),
        (lambda: KvInputs(blocks=1, block_size=0), "block_size"),
        (lambda: VerifyInputs(slots=1, max_draft_tokens=1.5), "max_draft_tokens"),
        (lambda: StateInputs(formats=FORMATS, slots=-1), "slots"),
    ],
)
def test_a_count_out_of_range_is_named(make, name):
    with pytest.raises(OutriderError, match=f"{name} must be"):
        make()
