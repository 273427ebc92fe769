"""A model's share of a budget, planned from its config alone."""

import json

import pytest

from outrider.loading import ModelFiles, plan_memory
from outrider.loading.share import plan_share, with_fixed_budgets
from outrider.options import EngineOptions
from tests.support.pictures import SMOLVLM

GIB = 1 << 30
_LLAMA_8B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
_LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    (folder / "config.json").write_text(json.dumps(_LLAMA_8B | {"max_position_embeddings": 131072}))
    return ModelFiles(folder)


@pytest.mark.parametrize(("budget", "most"), [(64, 24.1), (24, 14.1), (12, 10.1)])
def test_a_share_leaves_room_and_is_planned_again_at_the_load(llama, budget, most):
    plan = plan_share(llama, EngineOptions(memory=budget * GIB, threads=2))
    assert (most - 0.5) * GIB < plan.total_bytes <= most * GIB
    assert plan.capacity.max_context >= 4096
    assert plan_memory(llama, plan.options).capacity == plan.capacity


def test_a_share_grows_to_meet_a_context_and_a_tight_budget_is_taken_whole(llama):
    plan = plan_share(llama, EngineOptions(memory=24 * GIB, max_context=65536, threads=2))
    assert (plan.capacity.max_context, 16 * GIB < plan.total_bytes < 24 * GIB) == (65536, True)
    assert plan.capacity.cache_blocks >= 128
    tight = EngineOptions(memory=int(8.6 * GIB), threads=2)
    assert plan_share(llama, tight).capacity == plan_memory(llama, tight).capacity


def test_a_share_does_not_grow_for_the_draft_memory(llama):
    """The context takes all that it can, in blocks of 4 MiB. One of these shares has less than 1 MiB left."""
    budgets = [40 * GIB + (step << 22) for step in range(4)]
    plans = [plan_share(llama, EngineOptions(memory=budget, cache_memory=GIB, threads=2)) for budget in budgets]
    assert {"memory" in plan.drafter_names for plan in plans} == {False, True}
    assert max(plan.options.memory for plan in plans) < 18.1 * GIB


def test_a_gpu_is_shared_too(llama):
    plan = plan_share(llama, with_fixed_budgets(EngineOptions(backend="cuda", gpu_memory="24GiB", memory="16GiB")))
    assert (plan.cpu_work, 13 * GIB < plan.gpu_bytes < 14.1 * GIB) == ((), True)


@pytest.mark.parametrize("budget", ["800MiB", "2GiB"])
def test_images_are_seen_as_with_the_whole_budget(budget):
    files, options = ModelFiles(SMOLVLM), EngineOptions(memory=budget, threads=2)
    assert plan_share(files, options).image_syntax == plan_memory(files, options).image_syntax
