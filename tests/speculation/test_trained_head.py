"""A head's folder, in the engine."""

import json
import shutil
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider import LLM, OutriderError, SamplingParams
from outrider.circuit.weights import as_ranges
from outrider.models import load_circuit, open_checkpoint
from outrider.models.layers.mtp import HeadShape, head_weights
from outrider.speculation.drafters.mtp_graphs import scored_tokens
from tests.checkpoints import gguf_cases as cases
from tests.support import FIXTURES, TINY
from tests.support.heads import write_head
from tests.support.random_model import write_random_model
from tests.support.stepping import Job, open_service, output_of, run_jobs, watch_drafts

SMALL = {"threads": 1, "memory": "1GiB", "max_context": 128}
SCATTERED = np.random.default_rng(0).permutation(2048)[:600].tolist()


@pytest.fixture(scope="module")
def own_head(tmp_path_factory):
    """The tiny model's own head, as if it had been trained."""
    circuit = load_circuit(TINY)
    with open_checkpoint(TINY).open_tensors(circuit.aliases) as store:
        tensors = {weight.name: store.read(weight.name) for weight in head_weights(circuit)}
    shape = asdict(HeadShape.of(circuit.draft))
    return write_head(tmp_path_factory.mktemp("own") / "head", TINY, SCATTERED, tensors, shape, version=1)


@pytest.fixture
def head(own_head, tmp_path):
    return shutil.copytree(own_head, tmp_path / "head")


def drafts_of(params, **options):
    with open_service(TINY, speculate="mtp", draft_tokens=3, weights="f32", **options) as service:
        drafts = watch_drafts(service)
        run_jobs(service, [Job(service.prompts.from_raw("class Error(Exception):\n"), params)])
        return drafts, service.prompts.tokenizer.added_token_ids


def test_every_family_takes_a_head_and_keeps_its_tokens(random_model, tmp_path):
    jobs = [Job(list(range(size)), SamplingParams(max_tokens=20, seed=size, logprobs=2)) for size in (1, 40, 45)]
    with open_service(random_model, speculate="off") as plain:
        expected = [output_of(result) for result in run_jobs(plain, jobs)]
    for version in (1, 2):
        head = write_head(tmp_path / f"head-{version}", random_model, [90, 3, 41, 42, 7], version=version)
        with open_service(random_model, draft_head=head, speculate="mtp", draft_tokens=3) as service:
            results = [run_jobs(service, [job])[0] for job in jobs]
        assert [output_of(result) for result in results] == expected
        assert all(result.stats.drafted_tokens for result in results)
        assert results[2].stats.cached_tokens


@pytest.mark.parametrize("family", ["llama", "qwen35"])
def test_an_induction_head_drafts_alike_after_a_hit_and_on_every_backend(random_models, tmp_path, family):
    model, job = random_models[family], Job(list(range(45)), SamplingParams(max_tokens=12, seed=1))
    vocabulary = range(load_circuit(model).vocab_size)  # the native backend rounds a trimmed one to 4 bits
    options = {"draft_head": write_head(tmp_path / "head", model, vocabulary, version=2), "speculate": "mtp"}

    def drafts(times=1, **more):
        with open_service(model, **options, draft_tokens=3, weights="f32", kv_cache_dtype="f32", **more) as service:
            for _ in range(times - 1):
                run_jobs(service, [job])
            seen = watch_drafts(service)
            assert bool(run_jobs(service, [job])[0].stats.cached_tokens) == (times > 1)
            return seen

    cold = drafts()
    assert len({tuple(draft) for draft in cold.values()}) > 5
    assert drafts(times=2) == cold
    assert drafts(backend="torch") == cold


def test_a_head_rests_at_depth_0(random_models, tmp_path):
    head = write_head(tmp_path / "head", random_models["llama"], [1])
    with LLM(random_models["llama"], **SMALL, draft_head=head, speculate="mtp", draft_tokens=0) as llm:
        assert llm.generate([[1, 2, 3]], SamplingParams(max_tokens=8))[0].stats.drafted_tokens == 0


def test_a_stored_head_drafts_as_the_same_head_in_a_checkpoint(own_head):
    params = SamplingParams(max_tokens=40, seed=1)
    assert drafts_of(params, draft_head=own_head, draft_vocab=2048) == drafts_of(params)


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0},
        {"temperature": 1},
        {"temperature": 0, "repetition_penalty": 2, "logit_bias": {SCATTERED[0]: 6}},
    ],
)
def test_a_counted_vocabulary_changes_only_the_guesses_that_it_lacks(own_head, params):
    params = SamplingParams(max_tokens=120, seed=1, ignore_eos=True, **params)
    (whole, _), (trimmed, added) = drafts_of(params), drafts_of(params, draft_head=own_head)
    assert all(token in {*SCATTERED, *added, *before} for before, draft in trimmed.items() for token in draft)
    common = [before for before in trimmed.keys() & whole.keys() if whole[before][0] in SCATTERED]
    assert len(common) >= 5
    assert [trimmed[before][0] for before in common] == [whole[before][0] for before in common]


@given(st.lists(st.integers(0, 49), unique=True), st.integers(1, 50))
def test_the_scored_tokens_are_the_commonest_then_the_lowest(ranking, count):
    expected = sorted([*ranking, *(token for token in range(50) if token not in ranking)][:count])
    assert scored_tokens(ranking, count).tolist() == expected
    assert [row for rows in as_ranges(expected) for row in rows] == expected


def test_a_head_runs_on_a_quantised_file_and_on_torch(own_head, tmp_path):
    model = FIXTURES / "llama-cpp" / "wide-Q4_K_M.gguf"
    cases = [(model, write_head(tmp_path / "head", model, [9, 1, 5]), {}), (TINY, own_head, {"backend": "torch"})]
    for model, head, options in cases:
        with LLM(model, **SMALL, **options, draft_head=head, speculate="mtp", draft_tokens=2) as llm:
            assert llm.generate([[1, 2, 3]], SamplingParams(max_tokens=8, ignore_eos=True))[0].stats.drafted_tokens


def test_a_head_for_another_model_is_refused(own_head, random_models, tmp_path):
    with pytest.raises(OutriderError, match=r"another model: the-target has a width of 256"):
        LLM(random_models["llama"], **SMALL, draft_head=own_head)
    head = write_head(tmp_path / "head", random_models["llama"], [1])
    with pytest.raises(OutriderError, match=r"another model: the-target has the shape of .* but other weights"):
        LLM(write_random_model(tmp_path / "other", "llama", seed=1), **SMALL, draft_head=head)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def edit(*keys, value):
    def change(path):
        section = config = json.loads(path.read_text())
        for key in keys[:-1]:
            section = section[key]
        section[keys[-1]] = value
        path.write_text(json.dumps(config))

    return change


@pytest.mark.parametrize(
    ("file", "harm", "message"),
    [
        ("head.safetensors", flip_a_bit, "head.safetensors is damaged"),
        ("head.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-9]), "head.safetensors is damaged"),
        ("head.safetensors", lambda path: path.unlink(), "Cannot read .*head.safetensors"),
        ("head.json", lambda path: path.write_text(path.read_text()[:-9]), "head.json is not valid JSON"),
        ("head.json", lambda path: path.unlink(), "has no head.json"),
        ("head.json", lambda path: shutil.rmtree(path.parent), "There is no folder"),
        ("head.json", edit("version", value=3), "format 3, from a later release"),
        ("head.json", edit("version", value=2), "has no shape.heads|heads is"),
        ("head.json", edit("format", value="other"), "head.json .* format is 'other'"),
        ("head.json", edit("vocabulary", value=[5, 2048]), "vocabulary is .* from 0 to 2047"),
        ("head.json", edit("vocabulary", value=[5, 5]), "distinct token ids"),
        ("head.json", edit("vocabulary", value=[]), "distinct token ids"),
        ("head.json", edit("target", value=3), "target is 3"),
        ("head.json", edit("target", "norm_probe", value=[float("nan")]), "norm_probe is"),
        ("head.json", edit("shape", "mlp_width", value=64), "but head.json calls for"),
        ("head.json", edit("shape", "rope_frequencies", value=[1] * 999), "half of head_dim"),
        ("head.json", edit("shape", "attention", "kv_heads", value=3), "kv_heads is 3"),
    ],
)
def test_a_damaged_head_is_refused(head, file, harm, message):
    harm(head / file)
    with pytest.raises(OutriderError, match=message):
        LLM(TINY, **SMALL, draft_head=head)


@pytest.mark.parametrize("other", [{"speculate": "ngram"}, {"draft_model": TINY}])
def test_a_head_that_would_not_be_used_is_refused(own_head, other):
    with pytest.raises(OutriderError, match="draft_head"):
        LLM(TINY, **SMALL, draft_head=own_head, **other)


@pytest.mark.parametrize("family", ["llama", "qwen35"])
def test_a_head_fits_its_model_in_another_format(tmp_path, family):
    folder = cases.write_checkpoint(tmp_path / "model", cases.CONFIGS[family])
    head = write_head(tmp_path / "head", folder, [9, 1, 5])
    quantised = cases.write_gguf(tmp_path / "model.gguf", *cases.convert(folder), "Q4_0")
    with LLM(quantised, **SMALL | {"max_context": 64}, draft_head=head, speculate="mtp", draft_tokens=2) as llm:
        assert llm.generate([[1, 2, 3]], SamplingParams(max_tokens=8, ignore_eos=True))[0].stats.drafted_tokens
