"""The backend that docs/extending.md gives as its example."""

import random
import runpy
from pathlib import Path

import numpy as np
import pytest

from outrider import OutriderError, SamplingParams
from outrider.backends.registry import BACKENDS, BackendKind
from tests.support.stepping import Job, open_service, output_of, poison, run_jobs

PROMPT = random.Random(0).choices(range(200), k=70)
EXACT = {"weights": "f32", "kv_cache_dtype": "f32", "max_context": 128}


@pytest.fixture
def on_numpy(monkeypatch):
    """Options that choose it. It borrows a name, as the option's values are fixed at import."""
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/numpy_backend.py"))
    kind = BackendKind(example["NumpyLayout"], lambda *_: example["NumpyBackend"](), ("f32",), ())
    monkeypatch.setitem(BACKENDS, "torch", kind)
    return EXACT | {"backend": "torch"}


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_logits_agree_with_the_native_backends(on_numpy, random_models, family):
    with (
        open_service(random_models[family], **on_numpy) as ours,
        open_service(random_models[family], **EXACT) as native,
    ):
        assert ours.isa == "numpy"
        np.testing.assert_allclose(*(run_jobs(service, [Job(PROMPT)])[0] for service in (ours, native)), atol=1e-3)


def test_drafts_and_the_disk_cache_change_no_bit(on_numpy, random_models, tmp_path):
    model, jobs = random_models["llama"], [Job(PROMPT, SamplingParams(seed=0, max_tokens=12, logprobs=1))]
    with open_service(model, **on_numpy, speculate="off") as service:
        [expected] = run_jobs(service, jobs)
    for cached_tokens in (0, 69):
        with open_service(model, **on_numpy, draft_model=model, draft_tokens=3, cache_dir=tmp_path) as service:
            poison(service)
            [result] = run_jobs(service, jobs)
        assert (output_of(result), result.stats.cached_tokens) == (output_of(expected), cached_tokens)
        assert result.stats.accepted_tokens > 0


@pytest.mark.parametrize(("family", "cause"), [("qwen35", "only K and V"), ("qwen3_moe", "no experts")])
def test_what_it_lacks_is_refused(on_numpy, random_models, family, cause):
    with pytest.raises(OutriderError, match=cause):
        open_service(random_models[family], **on_numpy)
