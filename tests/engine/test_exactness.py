"""The promise: batch mates, chunk size, threads and preemption change no bit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider import SamplingParams
from tests.support.random_model import write_random_model
from tests.support.stepping import Job, open_service, output_of, poison, run_jobs

pytestmark = pytest.mark.kernels

VOCAB, CONTEXT = 203, 320
PLAIN = {"speculate": "off", "prefix_cache": False, "max_context": CONTEXT}
# Every value of every option, and the defaults together.
FORMATS = [
    ("f32", "f32", "f32"),
    ("bf16", "q8", "bf16"),
    ("q8", "f16", "f32"),
    ("q8", "q8", "bf16"),
    ("q4", "f16", "bf16"),
    ("q4", "f32", "f32"),
]


def make_jobs():
    """Together they outgrow a pool of one context. The longest crosses an attention span while it decodes."""
    rng = np.random.default_rng(0)
    shapes = [(1, 70, 0), (30, 75, 0.9), (61, 40, 1.3), (90, 45, 0), (247, 14, 0.7)]
    jobs = [
        Job(
            rng.integers(VOCAB, size=length).tolist(),
            SamplingParams(max_tokens=new, temperature=temperature, seed=length, ignore_eos=True, logprobs=VOCAB),
        )
        for length, new, temperature in shapes
    ]
    return [*jobs, Job(rng.integers(VOCAB, size=290).tolist())]


@pytest.mark.parametrize("formats", FORMATS, ids="-".join)
def test_logits_and_samples_do_not_depend_on_how_they_were_computed(random_model, formats, isa):
    options = PLAIN | dict(zip(("weights", "kv_cache_dtype", "ssm_h_storage"), formats, strict=True))
    jobs = make_jobs()
    with open_service(random_model, **options, max_seqs=1) as alone:
        *expected, expected_logits = [run_jobs(alone, [job])[0] for job in jobs]
    assert np.isfinite(expected_logits).all()
    preemptions = []

    @settings(max_examples=5)
    @given(
        threads=st.integers(1, 4),
        prefill_chunk=st.sampled_from([64, 1, 2, 3, 5, 7, 9, 31, 33, 65, 512]),
        max_seqs=st.integers(3, 6),
        kv_tokens=st.sampled_from([CONTEXT, CONTEXT + 32, 6 * CONTEXT]),
        arrivals=st.lists(st.integers(0, 12), min_size=len(jobs), max_size=len(jobs)),
    )
    def check(arrivals, **shape):
        with open_service(random_model, **options, **shape) as service:
            poison(service)
            *results, logits = run_jobs(
                service, [Job(j.prompt, j.params, a) for j, a in zip(jobs, arrivals, strict=True)]
            )
        assert np.array_equal(logits, expected_logits)
        assert list(map(output_of, results)) == list(map(output_of, expected))
        preemptions.append(sum(result.stats.preemptions for result in results))

    check()
    assert any(preemptions)


def test_decoding_gives_the_logits_of_a_prefill(random_model, isa):
    with open_service(random_model, **PLAIN) as service:
        [result] = run_jobs(service, [Job([7], SamplingParams(seed=0, ignore_eos=True, logprobs=2))])
        [logits] = run_jobs(service, [Job([7, *result.token_ids[:-1]])])
    assert len(logits) == CONTEXT - 1
    for row, ((first, high), (second, low)) in zip(logits, result.top_logprobs, strict=True):
        assert first == row.argmax()
        assert high - low == pytest.approx(float(row[first]) - float(row[second]), abs=1e-12)


@pytest.mark.parametrize("kv_format", ["f16", "q8"])
def test_a_task_that_attends_with_several_heads_changes_no_bit(tmp_path, kv_format, isa):
    """One thread takes the five KV heads of this batch in groups. Four threads take them singly."""
    model = write_random_model(tmp_path, "llama", num_attention_heads=10, num_key_value_heads=5, head_dim=100)
    options = PLAIN | {"max_context": 640, "kv_cache_dtype": kv_format}
    rng = np.random.default_rng(0)
    params = SamplingParams(max_tokens=20, seed=0, ignore_eos=True, logprobs=VOCAB)
    jobs = [Job(rng.integers(VOCAB, size=length).tolist(), params) for length in (505, 250, 3, 290)]
    with open_service(model, **options) as service:
        expected = [output_of(run_jobs(service, [job])[0]) for job in jobs]
    for threads in (1, 4):
        with open_service(model, **options, threads=threads) as service:
            poison(service)
            assert list(map(output_of, run_jobs(service, jobs))) == expected


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen4"])
def test_threads_that_share_a_heads_queries_change_no_bit(tmp_path, family, isa):
    """Five threads cut a chunk's queries into tiles. Where it crosses a span, some see nothing of the later one."""
    model = write_random_model(tmp_path, family)
    params = SamplingParams(max_tokens=2, seed=0, ignore_eos=True, logprobs=5)
    jobs, outputs = [Job(np.random.default_rng(0).integers(59, size=275).tolist(), params)], []
    for shape in ({"threads": 1}, {"threads": 5, "prefill_chunk": 11}):
        with open_service(model, **PLAIN, **shape) as service:
            poison(service)
            outputs.append(output_of(run_jobs(service, jobs)[0]))
    assert outputs[0] == outputs[1]
