"""Opens models on the GPU that the tests use, at a chosen split, and compares them with the CPU."""

import random
from dataclasses import replace

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from outrider import SamplingParams
from outrider.backends import Split
from outrider.backends.cuda import devices
from outrider.backends.cuda.emulator.driver import EmulatedDriver
from outrider.doctor.promise import Fallible
from outrider.loading import ModelFiles, plan_memory
from outrider.options import EngineOptions
from tests.support.random_model import CONFIGS, write_random_model
from tests.support.stepping import Job, open_service, output_of, run_jobs
from tests.support.systems import IS_WINDOWS
from tests.support.twins import DEVICE

ON_GPU = {"backend": "cuda", "device": DEVICE}
needs_gpu = pytest.mark.skipif(IS_WINDOWS and DEVICE == devices.EMULATED, reason="Windows has no emulated GPU")
# With all of these given, only the split can give way to a budget.
SIZES = {"max_context": 96, "max_seqs": 3, "prefill_chunk": 44, "kv_tokens": 288, "cache_memory": "2MiB"}
_VOCAB = 259


def write_model(folder, family, **changes):
    """A random model with a token for each byte, which a grammar needs."""
    vocabularies = {name: size + _VOCAB - 203 for name, size in CONFIGS[family].items() if "vocab_size" in name}
    write_random_model(folder, family, **vocabularies | changes)
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def open_on_cpu(model, **options):
    return open_service(model, **SIZES | options, arithmetic="universal")


def budget_for(model, split, options):
    """The `gpu_memory` that makes the planner choose this split."""
    plan = plan_memory(ModelFiles(model), EngineOptions(**options, memory="1GiB", gpu_memory="1GiB"))
    return replace(plan, gpu=plan.gpu._replace(split=split)).gpu_bytes


def open_on_gpu(model, split=None, *, is_reversed=False, **options):
    options, split = SIZES | ON_GPU | options, split or Split()
    with pytest.MonkeyPatch.context() as patch:
        if is_reversed and DEVICE == devices.EMULATED:
            patch.setattr(devices, "open_driver", lambda _: EmulatedDriver(is_reversed=True))
        service = open_service(model, **options, gpu_memory=budget_for(model, split, options))
    assert service.plan.gpu.split == split
    return service


def mixed_jobs():
    """Greedy, sampled and constrained requests, which share steps. The last shares a prefix with the first."""
    rng, common = random.Random(0), {"max_tokens": 7, "ignore_eos": True, "logprobs": 2}
    first, second, third = (rng.choices(range(3, 200), k=length) for length in (39, 5, 6))
    return [
        Job(first, SamplingParams(temperature=0, seed=0, **common)),
        Job(second, SamplingParams(temperature=1.5, top_k=40, top_p=0.9, seed=1, presence_penalty=0.5, **common)),
        Job(third, SamplingParams(temperature=1, seed=2, regex="[a-m]{2}: [0-9]{3}", max_tokens=9), arrival=1),
        Job(first + second, SamplingParams(temperature=1, seed=3, **common), arrival=4),
    ]


class Knowing(Fallible):
    """Drafts what the CPU went on to pick."""

    def __init__(self, jobs, results):
        super().__init__([job.prompt + result.token_ids for job, result in zip(jobs, results, strict=True)])


def assert_same_outputs(service, jobs, expected):
    """Returns the results."""
    for pool in service.engine.runner.pools.values():  # so that reading what was never written shows
        service.engine.runner.memory.copy(np.full(pool.shape, 0xFF, np.uint8), pool)
    results = run_jobs(service, jobs)
    assert list(map(output_of, results)) == list(map(output_of, expected))
    return results
