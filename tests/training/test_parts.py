import random
from dataclasses import asdict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider.engine import Outputs
from outrider.models import load_circuit, open_checkpoint
from outrider.models.layers.induction_head import InductionShape
from outrider.service import GenerationRequest
from outrider.text import Prompt
from outrider.training.acceptance import Acceptance
from outrider.training.batches import shuffled_batches
from outrider.training.corpus import Corpus
from outrider.training.evaluation import evaluate
from outrider.training.first_weights import new_tensors
from outrider.training.head import Head, Tables, stored_tensors
from outrider.training.loss import _LmHead, _match
from outrider.training.openers import OPENERS
from outrider.training.optimiser import _orthogonalise
from outrider.training.prompts import GivenPrompts, InventedPrompts
from outrider.training.vocabulary import choose_vocabulary
from outrider.training.writer import Writer, plain_sampling
from tests.support import TINY
from tests.support.heads import write_head
from tests.support.stepping import Job, open_service, run_jobs

CPU = torch.device("cpu")
EXACT = {"weights": "f32", "kv_cache_dtype": "f32", "max_context": 512}
CIRCUIT = load_circuit(TINY)
SHAPE = InductionShape.for_width(CIRCUIT.width)


def write(path, num_texts, model=TINY, limit_bytes=1 << 30, **options):
    with open_service(model, speculate="off", **options) as service:
        corpus = Corpus(path, service.plan.circuit.width)
        writer = Writer(service, InventedPrompts(service.prompts, None, 0), corpus, limit_bytes, 0)
        writer.write(0, lambda: len(corpus.training) + len(corpus.held_out) < num_texts)
    return corpus


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    with write(tmp_path_factory.mktemp("corpus") / "text.bin", 64, **EXACT) as corpus:
        yield corpus


def assert_own_hidden_states(corpus, model, **formats):
    with open_service(model, speculate="off", prefix_cache=False, **formats) as service:
        for text in corpus.training + corpus.held_out:
            request = GenerationRequest([text.tokens.tolist()], plain_sampling(1, 0), outputs=Outputs(hidden=True))
            [generation] = service.submit(request)
            generation.result()
            seen = [generation.hidden.get().hidden for _ in range(generation.hidden.qsize())]
            assert np.array_equal(corpus.hidden(text, range(len(text.tokens))), np.concatenate(seen).astype(np.float16))


@pytest.mark.parametrize("family", ["llama", "qwen35"])
def test_texts_have_their_own_hidden_states_through_cache_hits_and_preemption(random_models, tmp_path, family):
    model, formats = random_models[family], {"weights": "f32", "kv_cache_dtype": "f32"}
    with write(tmp_path / "text.bin", 8, model, kv_tokens=160, max_context=96, **formats) as corpus:
        assert_own_hidden_states(corpus, model, **formats)


@pytest.mark.parametrize("family", ["llama", "qwen35"])
def test_no_text_is_lost_for_having_the_prompt_of_another(random_models, tmp_path, monkeypatch, family):
    model, opening = random_models[family], list(range(3, 43))
    monkeypatch.setattr("outrider.training.writer.REPLY_TOKENS", 8)
    monkeypatch.setattr("outrider.training.writer.HELD_OUT_TOKENS", 8)
    monkeypatch.setattr(InventedPrompts, "opening", lambda _, index: [*opening, index % 2])
    monkeypatch.setattr(InventedPrompts, "complete", lambda *_: Prompt(opening * 2))
    with open_service(model, speculate="off", max_seqs=2, max_context=96) as service:
        corpus = Corpus(tmp_path / "text.bin", service.plan.circuit.width)
        writer = Writer(service, InventedPrompts(service.prompts, None, 0), corpus, 1 << 30, 0)
        writer.write(0, lambda: writer.num_begun < 16)
    with corpus:
        assert len(corpus.training + corpus.held_out) >= writer.num_begun - 6  # 4 under way; a reply may end at once
        assert len(writer._openings) == len(opening) + 2  # which does not grow with the texts
        assert_own_hidden_states(corpus, model)


def test_invented_prompts_are_user_turns(corpus):
    with open_service(TINY) as service:
        prompts = {service.prompts.tokenizer.decode(t.tokens[: t.prompt_tokens].tolist()) for t in corpus.training}
    assert len(prompts) > 10
    assert all("<|im_start|>user\n" in prompt and "<|im_end|>\n<|im_start|>assistant\n" in prompt for prompt in prompts)
    begun = [prompt.split("user\n")[1].startswith(OPENERS) for prompt in prompts]
    assert len(begun) / 2 < sum(begun) < len(begun)


def test_the_text_stays_within_its_limit(tmp_path):
    with write(tmp_path / "text.bin", 10**6, limit_bytes=300_000):
        assert 100_000 < (tmp_path / "text.bin").stat().st_size <= 300_000


@pytest.fixture(scope="module")
def tables():
    with open_checkpoint(TINY).open_tensors(CIRCUIT.aliases) as store:
        return Tables.read(CIRCUIT, store, range(2048), CPU)


@pytest.fixture(scope="module")
def first_tensors(corpus, tables):
    sample = next(shuffled_batches(corpus, 4096, random.Random(0), CPU))
    return new_tensors(SHAPE.attach(CIRCUIT), sample, tables, torch.Generator().manual_seed(0))


def test_a_new_head_copies_before_its_first_step(corpus, tables, first_tensors):
    def misses(tensors):
        head = Head(SHAPE.attach(CIRCUIT), {name: x.clone() for name, x in tensors.items()}, tables, torch.float32)
        return sum(runs.count(0) for runs in evaluate(head, corpus, range(2048), 1))

    name = "mtp.attention.k_proj.weight"
    assert misses(first_tensors) < 0.8 * misses(first_tensors | {name: first_tensors[name].roll(1, 1)})


@pytest.mark.parametrize("is_new", [False, True])
@pytest.mark.parametrize("depth", [1, 3])
def test_the_trainer_drafts_as_the_engine_does(corpus, tables, first_tensors, tmp_path, depth, is_new):
    if is_new:
        arrays = {name: tensor.numpy() for name, tensor in first_tensors.items()}
        head = Head(SHAPE.attach(CIRCUIT), {name: torch.tensor(x) for name, x in arrays.items()}, tables, torch.float32)
        folder = write_head(tmp_path / "head", TINY, range(2048), arrays, asdict(SHAPE), version=2)
    else:
        with open_checkpoint(TINY).open_tensors(CIRCUIT.aliases) as store:
            head, folder = Head(CIRCUIT, stored_tensors(CIRCUIT, store), tables, torch.float32), None
    runs = evaluate(head, corpus, range(2048), depth)
    with open_service(TINY, **EXACT, speculate="mtp", draft_head=folder, draft_tokens=depth) as service:
        lengths = [len(text.tokens) - text.prompt_tokens for text in corpus.held_out]
        prompts = [text.tokens[: text.prompt_tokens].tolist() for text in corpus.held_out]
        # One token more than the text has, as the engine does not draft its last.
        results = run_jobs(service, [Job(p, plain_sampling(n + 1, 0)) for p, n in zip(prompts, lengths, strict=True)])
    engine = Acceptance.of_results(results)
    assert engine.accepted[-1] > 10
    assert Acceptance.of_runs(runs, depth).accepted == engine.accepted


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e4])
def test_a_step_keeps_a_gradients_directions_and_evens_their_sizes(scale):
    gradients = scale * torch.randn(3, 48, 200, generator=torch.Generator().manual_seed(0)) * torch.logspace(-1, 0, 200)
    left, _, right = torch.linalg.svd(gradients, full_matrices=False)
    assert torch.linalg.matrix_norm(_orthogonalise(gradients) - left @ right, 2).max() < 0.5


@pytest.mark.parametrize("cap", [None, 2.0])
def test_the_gradient_is_autograds(cap):
    generator = torch.Generator().manual_seed(0)
    output, lm_head, teacher = (torch.randn(shape, generator=generator) for shape in [(300, 8), (50, 8), (400, 50)])
    rows, columns = (torch.randint(end, (300,), generator=generator) for end in (400, 50))
    gradient, chances = _match(output, _LmHead(lm_head, cap), teacher.softmax(1), rows, columns)
    logits = output.requires_grad_() @ lm_head.T
    logprobs = (cap * (logits / cap).tanh() if cap else logits).log_softmax(1)
    torch.nn.functional.kl_div(logprobs, teacher.softmax(1)[rows], reduction="sum").backward()
    torch.testing.assert_close(gradient, output.grad)
    torch.testing.assert_close(chances, logprobs.exp()[range(300), columns].detach())


@pytest.mark.parametrize("num_rows", [5, 700])
def test_a_batch_pairs_each_token_with_the_state_before_it(tmp_path, num_rows):
    with Corpus(tmp_path / "text.bin", 1) as corpus:
        for length in (2, 30, 100):
            corpus.add(list(range(length)), np.arange(length, dtype=np.float32)[:, None], 1, is_held_out=False)
        for rows, _ in zip(shuffled_batches(corpus, num_rows, random.Random(0), CPU), range(20), strict=False):
            assert sum(rows.lengths) == num_rows
            assert rows.tokens.tolist() == rows.positions.tolist() == rows.after[:, 0].tolist()
            assert torch.equal(rows.before + 1, rows.after)


@settings(max_examples=40)
@given(st.integers(0, 3 * 57), st.binary(max_size=40))
def test_a_cut_file_keeps_its_whole_texts(tmp_path_factory, length, junk):
    path = tmp_path_factory.mktemp("cut") / "text.bin"
    with Corpus(path, 3) as corpus:
        for first in range(3):
            corpus.add([first] * 4, np.full((4, 3), first + 0.3, np.float32), 2, is_held_out=False)
    whole = path.read_bytes()
    assert len(whole) == 3 * 57
    path.write_bytes(cut := whole[:length] + junk)
    num_whole = sum(cut[: 57 * count] == whole[: 57 * count] for count in (1, 2, 3))
    with Corpus(path, 3) as corpus:
        corpus.add([9, 9], np.full((2, 3), 1e9, np.float32), 1, is_held_out=False)
    with Corpus(path, 3) as corpus:
        assert [text.tokens[0] for text in corpus.training] == [*range(num_whole), 9]
        assert np.isfinite(corpus.hidden(corpus.training[-1], range(2))).all()


@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=3), min_size=1, max_size=80), st.integers(0, 9))
def test_given_prompts_are_all_used_and_none_is_both_kinds(prompts, seed):
    taken = [GivenPrompts(list(map(Prompt, prompts)), seed, "").take(index) for index in range(2 * len(prompts))]
    held_out, trained = (
        {tuple(prompt.token_ids) for prompt, is_held in taken if is_held == kind} for kind in (True, False)
    )
    distinct = set(map(tuple, prompts))
    assert held_out
    assert held_out | trained == distinct
    assert held_out & trained == (distinct if len(distinct) == 1 else set())


def test_the_vocabulary_is_the_commonest_tokens():
    assert choose_vocabulary(np.array([0, 5, 0, 9, 1, 0]), 5, [5, 4]) == (3, 1, 4, 5, 0)
    counts = np.repeat([1, 1000, 0], [5000, 10000, 9000])
    assert choose_vocabulary(counts, None, ()) == tuple(range(5000, 5000 + 9805))
