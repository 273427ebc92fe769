"""A head with a wrong pairing still gives the right text, so its drafts are checked themselves."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from outrider import SamplingParams
from outrider.backends import Chunk, Logits, Sample
from outrider.circuit import DRAFT
from outrider.speculation import DraftFixed, MtpProposerState
from tests.support import FIXTURES, TINY
from tests.support.chats import chat_prompt, user
from tests.support.stepping import Job, add, open_service, poison, run_jobs, watch_drafts

EXPECTED = load_file(FIXTURES / "qwen35-tiny-expected.safetensors")
TOKENS = EXPECTED["tokens"].tolist()
EXACT = {"weights": "f32", "kv_cache_dtype": "f32", "speculate": "mtp", "max_context": 256, "prefix_cache": False}


def greedy(max_tokens):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)


def force(service, tokens):
    """The target picks these tokens, whatever it would have."""
    runner, tokens = service.engine.runner, [*tokens, 0, 0, 0, 0, 0]
    step = runner.step

    def forced(chunk, wanted):
        if not isinstance(wanted, Sample):
            return wanted
        following = tokens[chunk.start + len(chunk.tokens) - len(wanted.drafts) :]
        return wanted._replace(masks=((1 << token).to_bytes(256, "little") for token in following))

    runner.step = lambda batch: step(batch._replace(wanted=list(map(forced, batch.chunks, batch.wanted))))


@pytest.mark.parametrize("prefill_chunk", [2, 512])
@pytest.mark.parametrize(
    ("prompt", "drafted", "accepted"), [("class Error(Exception):\n", 36, 26), ("import os\nimport sys\n", 42, 21)]
)
def test_acceptance_is_llama_cpps(prompt, drafted, accepted, prefill_chunk):
    with open_service(TINY, **EXACT, draft_tokens=1, prefill_chunk=prefill_chunk) as service:
        [result] = run_jobs(service, [Job(service.prompts.from_raw(prompt), greedy(64))])
    assert (result.stats.drafted_by_depth, result.stats.accepted_by_depth) == ([drafted], [accepted])


@pytest.mark.parametrize(
    ("prompt_tokens", "prefill_chunk", "depth", "sits_out"),
    [
        (1, 512, 1, lambda length: False),
        (1, 512, 4, lambda length: False),
        (40, 3, 3, lambda length: length % 3 == 0),
        (70, 33, 2, lambda length: length % 20 < 13),  # longer than the head can keep hidden states waiting
    ],
)
def test_first_drafts_are_the_oracles(prompt_tokens, prefill_chunk, depth, sits_out):
    with open_service(TINY, **EXACT, draft_tokens=depth, prefill_chunk=prefill_chunk) as service:
        poison(service)
        drafts = watch_drafts(service, sits_out)
        force(service, TOKENS)
        [result] = run_jobs(service, [Job(TOKENS[:prompt_tokens], greedy(130 - prompt_tokens))])
    assert 0 < result.stats.accepted_tokens < result.stats.drafted_tokens
    assert len(drafts) > 10
    assert [draft[0] for draft in drafts.values()] == [EXPECTED["draft_argmax"][len(before) - 2] for before in drafts]


@pytest.mark.parametrize("prompt_tokens", [100, 127])
def test_chained_drafts_have_the_oracles_logits(prompt_tokens):
    with open_service(TINY, **EXACT, draft_tokens=4, prefill_chunk=50) as service:
        runner, logits = service.engine.runner, []
        step = runner.step

        def step_with_logits(batch):
            if batch.graph == DRAFT:  # the second run writes the same K and V again
                logits.append(np.empty((1, 2048), np.float32))
                hidden = [part.copy() for part in batch.hidden]
                step(batch._replace(wanted=[Logits(logits[-1])], hidden=hidden))
                batch = batch._replace(hidden=hidden)
            return step(batch)

        runner.step = step_with_logits
        watch_drafts(service, lambda length: length > 128 or 122 < length < 128)
        force(service, TOKENS)
        run_jobs(service, [Job(TOKENS[:prompt_tokens], greedy(133 - prompt_tokens))])
    np.testing.assert_allclose(np.concatenate(logits[-4:]), EXPECTED["chain_logits"], rtol=0, atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"weights": "q8", "kv_cache_dtype": "q8", "draft_vocab": 256}])
def test_at_a_fixed_depth_batching_changes_no_draft(options):
    jobs = [Job(TOKENS[start : start + 9 + start], greedy(40), start // 7) for start in (0, 11, 23, 37)]
    drafts = []
    for max_seqs in (1, 4):
        with open_service(TINY, **EXACT | options, draft_tokens=3, max_seqs=max_seqs, prefill_chunk=16) as service:
            drafts.append(watch_drafts(service))
            run_jobs(service, jobs)
    assert drafts[0] == drafts[1]
    assert len(drafts[0]) > 40


def test_a_trimmed_vocabulary_drafts_low_ids_added_tokens_and_those_of_the_context():
    with open_service(TINY, **EXACT, draft_tokens=2, draft_vocab=128) as service:
        drafts, added = watch_drafts(service), service.prompts.tokenizer.added_token_ids
        chat = chat_prompt(service.prompts, [user("Count to 5.")])
        run_jobs(service, [Job(TOKENS, greedy(60)), Job(chat, greedy(40))])
    rare = [(token, before) for before, draft in drafts.items() for token in draft if token >= 128]
    assert all(token in before or token in added for token, before in rare)
    assert any(token not in added for token, _ in rare)


def test_the_state_follows_the_target():
    with open_service(TINY, **EXACT, draft_tokens=3) as service:
        engine = service.engine
        add(service, TOKENS[:20], greedy(50))
        for _ in range(10):
            engine.step()
            [sequence] = engine.scheduler.running
            state = sequence.draft_state.contexts[0].state
            assert state.seq_len + state.pending_catchup == sequence.num_fed
            assert (state.last_pair_key, state.last_num_drafted) == (state.seq_len - 1, 0)
        assert len(state.last_drafts) == 3
    assert MtpProposerState().last_pair_key is None


@pytest.mark.parametrize(("max_seqs", "rows"), [(1, None), (3, 3)])
def test_a_draft_step_takes_no_more_rows_than_were_planned(max_seqs, rows):
    with open_service(TINY, **EXACT, max_seqs=max_seqs) as service:
        fixed = DraftFixed.allocate(service.engine.runner)
    assert (fixed.rows, fixed.vocab) == (rows, 2048)
    assert fixed.k_pool.strides[0] == fixed.v_pool.strides[0] == fixed.cache_stride
    assert [type(chunk) for chunk in fixed.meta_rows(max_seqs)] == [Chunk] * max_seqs
    with pytest.raises(ValueError, match="A draft step takes"):
        fixed.meta_rows(max_seqs + 1)
