import json

import pytest

from outrider import LLM, load_circuit
from outrider.errors import CheckpointError
from tests.support.random_model import CONFIGS


def write_config(folder, family, changes):
    (folder / "config.json").write_text(json.dumps(CONFIGS[family] | changes))
    return folder


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, **parameters}}


@pytest.mark.parametrize("load", [load_circuit, LLM])
def test_an_unknown_architecture_is_named_beside_the_known_ones(tmp_path, load):
    with pytest.raises(CheckpointError, match=r"architecture 'mamba'.*llama, qwen2"):
        load(write_config(tmp_path, "llama", {"model_type": "mamba"}))


def test_a_quantised_checkpoint_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"already quantised.*original checkpoint"):
        load_circuit(write_config(tmp_path, "llama", {"quantization_config": {"quant_method": "gptq"}}))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"model_type": None}, "model_type is missing"),
        ("llama", {"model_type": ["llama"]}, "model_type is .* must be a string"),
        ("llama", {"hidden_size": None}, "hidden_size is missing"),
        ("llama", {"hidden_size": "72"}, "hidden_size is '72', but must be a whole number"),
        ("llama", {"vocab_size": True}, "vocab_size is True"),
        ("llama", {"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ("llama", {"num_key_value_heads": 4}, "num_key_value_heads is 4, but must be a divisor of 6"),
        ("llama", {"head_dim": 25}, "head_dim is 25, but must be even"),
        ("llama", {"head_dim": None, "hidden_size": 78}, "head_dim is 13, but must be even"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act is 'gelu', but must be silu"),
        ("llama", {"rms_norm_eps": -1e-6}, "rms_norm_eps is .* must be a positive number"),
        ("llama", {"rope_theta": float("nan")}, "rope_theta is nan"),
        ("llama", {"tie_word_embeddings": "no"}, "tie_word_embeddings is 'no', but must be true or false"),
        ("llama", {"rope_scaling": "linear"}, "rope_scaling is 'linear', but must be an object"),
        ("llama", {"rope_scaling": {"type": "spiral"}}, "type is 'spiral', but must be default or linear"),
        ("llama", rope("spiral"), "rope_type is 'spiral', but must be default or linear"),
        ("llama", rope("linear"), "factor is missing"),
        ("llama", rope("llama3", factor=8), "low_freq_factor is missing"),
        ("llama", rope("yarn", factor=2, rope_theta=1), "rope_theta is 1, but must be above 1"),
        ("llama", rope("longrope", short_factor=[1.0]), "short_factor is .* a list of 12 positive numbers"),
        ("qwen35", {"text_config": [1]}, "text_config is .* must be an object"),
        ("qwen35", {"layer_types": ["full_attention"]}, "layer_types is .* each of the 3 layers"),
        ("qwen35", {"layer_types": ["sliding_attention"] * 3}, "layer_types is .* full_attention or linear_attention"),
        ("qwen35", {"linear_num_key_heads": 3}, "linear_num_key_heads is 3, but must be a divisor of 4"),
        ("qwen35", {"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim is 1"),
        ("qwen35", {"partial_rotary_factor": 0.3}, "partial_rotary_factor is 0.3, .* an even count"),
        ("qwen35", {"partial_rotary_factor": 2}, "partial_rotary_factor is 2"),
    ],
)
def test_a_bad_value_is_named_with_what_it_must_be(tmp_path, family, changes, message):
    with pytest.raises(CheckpointError, match=rf"config\.json of .*{message}"):
        load_circuit(write_config(tmp_path, family, changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"head_dim": 1024}, "1024 dimensions per head"), ({"linear_conv_kernel_dim": 17}, "17 taps")],
)
def test_a_size_beyond_the_kernels_is_refused(tmp_path, changes, message):
    with pytest.raises(CheckpointError, match=f"{message}, and the native kernels take at most"):
        LLM(write_config(tmp_path, "qwen35", changes))


@pytest.mark.parametrize(
    ("changes", "max_context"),
    [
        (rope("dynamic", factor=4), 1024),
        (rope("longrope", short_factor=[1] * 12, original_max_position_embeddings=256), 256),
    ],
)
def test_the_context_ends_where_a_scaling_would_change_its_frequencies(tmp_path, changes, max_context):
    assert load_circuit(write_config(tmp_path, "llama", changes)).max_context == max_context
