"""A merged adapter gives what PEFT gives, whatever form the base model's files have."""

import shutil
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from outrider import OutriderError
from tests.checkpoints.gguf_cases import TOKENS, our_logits
from tests.images import cases as image_cases
from tests.support.oracle_cases import CASES
from tests.support.stepping import open_service

pytest.importorskip("peft")
from tests.support.adapters import write_adapter
from tests.support.oracle_torch import logits, write_checkpoint

WEIGHTS = "model.safetensors"
ENDS = ["embed_tokens", "lm_head"]
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
ADAPTERS = {
    "plain": ("llama", {}),
    "rslora": ("llama", {"use_rslora": True}),
    "patterns": ("llama", {"rank_pattern": {"v_proj": 7}, "alpha_pattern": {r"1\.mlp\.up_proj": 20, "v_proj": 2}}),
    "dora": ("llama-odd-biases", {"use_dora": True}),
    "biases": ("llama-odd-biases", {"bias": "all"}),
    "first-layer": ("llama", {"target_modules": ["q_proj"], "layers_to_transform": [0]}),
    "ends": ("llama", {"target_modules": ENDS}),
    "saved": ("llama", {"modules_to_save": [*ENDS, "norm"]}),
    "tied-embedding": ("qwen2-tied", {"target_modules": ENDS[:1]}),
    "tied-head": ("qwen2-tied", {"target_modules": ENDS[1:]}),
    "tied-saved": ("qwen2-tied", {"modules_to_save": ENDS[:1]}),
    "still-tied": ("qwen2-tied", {"target_modules": ENDS, "ensure_weight_tying": True}),
    "still-tied-saved": ("qwen2-tied", {"modules_to_save": ENDS[:1], "ensure_weight_tying": True}),
    "fused-long": ("phi3-old-long", {"use_dora": True}),
    "nested-hybrid": ("qwen35-vision-tied-bf16", {}),
    "split-experts": ("qwen3-moe", EXPERTS),
    "experts-by-their-old-names": ("qwen3-moe", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
    "all-linear-with-experts": ("qwen3-moe", {}),
    "transposed-experts": ("gpt-oss-fused-tied", EXPERTS),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    @cache
    def write(case):
        write_checkpoint(folder := tmp_path_factory.mktemp(case), CASES[case])
        return folder

    return write


@pytest.mark.parametrize("name", ADAPTERS)
def test_it_is_within_1e_3_of_peft(base, tmp_path, name):
    case, config = ADAPTERS[name]
    expected = logits(write_adapter(base(case), tmp_path, **config), TOKENS)
    np.testing.assert_allclose(our_logits(base(case), lora=tmp_path, vision="off"), expected, rtol=0, atol=1e-3)
    assert np.abs(our_logits(base(case), vision="off") - expected).max() > 0.03


def test_transposed_experts_on_a_file_that_has_them_one_by_one(base, tmp_path):
    model, split = base("gpt-oss-fused-tied"), tmp_path / "split"
    expected, tensors = logits(write_adapter(model, tmp_path, **EXPERTS), TOKENS), load_file(model / WEIGHTS)
    for name in [name for name in tensors if name.endswith("gate_up_proj")]:
        experts, both = name.removesuffix("gate_up_proj"), tensors.pop(name)
        stacks = {"gate": both[..., ::2], "up": both[..., 1::2], "down": tensors.pop(f"{experts}down_proj")}
        for part, stack in stacks.items():
            tensors |= {f"{experts}{index}.{part}_proj.weight": each.T.copy() for index, each in enumerate(stack)}
    save_file(tensors, shutil.copytree(model, split) / WEIGHTS)
    np.testing.assert_allclose(our_logits(split, lora=tmp_path), expected, rtol=0, atol=1e-3)


def test_dora_in_an_expert_that_is_stored_transposed_is_refused(base, tmp_path):
    model, expert = base("gpt-oss-fused-tied"), "model.layers.0.mlp.experts.0.down_proj"
    _, inputs, outputs = load_file(model / WEIGHTS)["model.layers.0.mlp.experts.down_proj"].shape
    shapes = {"A.weight": (2, inputs), "B.weight": (outputs, 2), "magnitude_vector": outputs}
    write_adapter(model, tmp_path, target_modules=["q_proj"], use_dora=True)
    save_file({f"{expert}.lora_{part}": np.ones(s) for part, s in shapes.items()}, tmp_path / f"adapter_{WEIGHTS}")
    with pytest.raises(OutriderError, match=f"has DoRA in '{expert}'"):
        our_logits(model, lora=tmp_path)


def test_the_torch_backend(base, tmp_path):
    expected = logits(write_adapter(base("qwen2-tied"), tmp_path, modules_to_save=["lm_head"]), TOKENS)
    ours = our_logits(base("qwen2-tied"), lora=tmp_path, backend="torch")
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("case", image_cases.ONE_EACH)
def test_a_vision_tower_is_adapted_too(tmp_path, case):
    model, adapter, merged = image_cases.write_checkpoint(tmp_path / "model", case), tmp_path / "lora", tmp_path / "new"
    adapted = write_adapter(model, adapter, exclude_modules=r"(?!.*(vis|connector)).*")
    adapted.merge_and_unload().save_pretrained(tmp_path / "saved")
    shutil.copytree(model, merged)
    shutil.copy(tmp_path / "saved/model.safetensors", merged)

    def seen(model, **options):
        with open_service(
            model, weights="f32", kv_cache_dtype="f32", speculate="off", vision="on", **options
        ) as service:
            return image_cases.logits_of(service, image_cases.CHAT)[1]

    expected = seen(merged)
    np.testing.assert_allclose(seen(model, lora=adapter), expected, rtol=0, atol=1e-3)
    assert np.abs(seen(model) - expected).max() > 0.03
