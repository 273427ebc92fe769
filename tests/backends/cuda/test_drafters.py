"""Published and trained drafters guess on the GPU what they guess on the CPU, and change no token."""

import pytest

from outrider import SamplingParams
from outrider.backends import Split
from tests.support import drafter_cases as cases
from tests.support.heads import write_head
from tests.support.on_gpu import assert_same_outputs, open_on_cpu, open_on_gpu
from tests.support.stepping import Job, run_jobs, watch_drafts
from tests.support.unrun_launches import TAKES_ALL

COMMON = {"max_tokens": 7, "ignore_eos": True, "logprobs": 2}
JOBS = [
    Job(cases.TOKENS[:36], SamplingParams(temperature=0, **COMMON)),
    Job(cases.TOKENS[3:8], SamplingParams(temperature=3, seed=1, presence_penalty=0.5, **COMMON)),
    Job(cases.TOKENS[:40], SamplingParams(temperature=1, top_k=9, seed=2, **COMMON), arrival=9),
]


@pytest.mark.skipif(not TAKES_ALL, reason="each brings kernels of its own, which take a while to compile")
@pytest.mark.parametrize("name", cases.CASES)
def test_drafts_and_tokens_are_the_cpus(name, tmp_path):
    target, drafter = cases.write_case(tmp_path, name)
    options = {"draft_head": drafter, "speculate": "mtp", "draft_tokens": 3, "weights": "q8"}
    if cases.CASES[name][1].get("draft_vocab_size", cases.VOCAB) == cases.VOCAB:
        options["draft_vocab"] = 20  # so that some tokens are rare
    assert_as_on_the_cpu(target, options)


def test_a_trained_head_drafts_as_on_the_cpu(random_models, tmp_path):
    head = write_head(tmp_path / "head", random_models["llama"], range(20), version=2)
    assert_as_on_the_cpu(
        random_models["llama"], {"draft_head": head, "speculate": "mtp", "draft_tokens": 3, "weights": "q8"}
    )


def assert_as_on_the_cpu(target, options):
    with open_on_cpu(target, **options) as service:
        drafts, expected = watch_drafts(service), run_jobs(service, JOBS)
    assert len({tuple(draft) for draft in drafts.values()}) > 3
    for split in (Split(), Split(True, 0, 1)):
        with open_on_gpu(target, split, is_reversed=split.lookups, **options) as service:
            seen = watch_drafts(service)
            assert assert_same_outputs(service, JOBS, expected)[-1].stats.cached_tokens >= 32
            assert split.lookups or not service.plan.cpu_work
        assert seen == drafts
