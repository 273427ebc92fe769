"""Published drafters guess what their makers' code guesses, and change no token."""

import json
from dataclasses import replace

import numpy as np
import pytest

from outrider import OutriderError, SamplingParams, load_circuit
from outrider.backends import Guess, Logits, Sample
from outrider.circuit import ops
from tests.checkpoints import gguf_cases
from tests.support import TINY
from tests.support import drafter_cases as cases
from tests.support.drafter_cases import ANCHORS, DEPTH, TOKENS
from tests.support.stepping import Job, open_service, output_of, poison, run_jobs, simulate_clock, watch_drafts

ORACLE = np.load(cases.ORACLE / "drafts.npz")
EXACT = {"weights": "f32", "kv_cache_dtype": "f32", "speculate": "mtp", "max_context": 128, "max_seqs": 2}
GREEDY = SamplingParams(temperature=0, ignore_eos=True)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    work = tmp_path_factory.mktemp("published")
    return {name: cases.write_case(work, name) for name in cases.CASES}


def drafts_along_the_text(target, drafter, **options):
    """The target is made to write TOKENS. Gives the guesses and their scores, by the newest token's position."""
    with open_service(target, **EXACT | options, draft_head=drafter, draft_tokens=DEPTH, prefix_cache=False) as service:
        poison(service)
        runner, scores = service.engine.runner, []
        step = runner.step

        def forced_and_scored(batch):
            [chunk], [wanted] = batch.chunks[:1], batch.wanted[:1] or [None]
            if isinstance(wanted, Sample):
                following = [*TOKENS, *[0] * 9][chunk.start + len(chunk.tokens) - len(wanted.drafts) :]
                batch = batch._replace(
                    wanted=[wanted._replace(masks=((1 << t).to_bytes(8, "little") for t in following))]
                )
            elif isinstance(wanted, Guess):
                batch = batch._replace(hidden=[part * 1 for part in batch.hidden])  # a run writes over its last output
                width = runner.plan.layout.workload.graphs[batch.logits_graph][0].output.width
                scores.append(np.empty((1, width), np.float32))
                step(batch._replace(wanted=[Logits(scores[-1])]))
            return step(batch)

        runner.step = forced_and_scored
        drafts = watch_drafts(service, lambda length: length - 1 not in ANCHORS)
        run_jobs(service, [Job(TOKENS[:1], replace(GREEDY, max_tokens=len(TOKENS) - 1))])
    rows = iter(scores)
    return {len(before) - 1: (draft, np.vstack([next(rows) for _ in draft])) for before, draft in drafts.items()}


def assert_drafts_are_the_oracles(name, drafts):
    assert len(drafts) >= len(ANCHORS) - 2  # an accepted guess skips a position
    for anchor, (guesses, scores) in drafts.items():
        index = ANCHORS.index(anchor)
        np.testing.assert_allclose(scores, ORACLE[f"{name}.scores"][index], atol=1e-3, rtol=0)
        assert guesses == ORACLE[f"{name}.guesses"][index].tolist()


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("name", cases.CASES)
def test_scores_and_guesses_are_the_oracles(folders, name, backend):
    assert_drafts_are_the_oracles(name, drafts_along_the_text(*folders[name], backend=backend))


@pytest.mark.parametrize("name", cases.CONVERTED)
def test_llama_cpps_files_give_the_same(folders, name):
    assert_drafts_are_the_oracles(name, drafts_along_the_text(folders[name][0], cases.ORACLE / f"{name}.gguf"))


@pytest.mark.parametrize("name", ["dflash", "dflash2", "dspark-rnn", "assistant"])
def test_rare_tokens_are_scored_like_the_others(folders, name):
    """With one common token, and the others in the prompt, the guesses are the same but for rounding to bf16."""
    params, seen = replace(GREEDY, max_tokens=30, temperature=1, top_k=0, top_p=1, seed=0), []
    for count in (None, 1):
        with open_service(
            folders[name][0], **EXACT, draft_head=folders[name][1], draft_tokens=2, draft_vocab=count
        ) as service:
            seen.append(watch_drafts(service))
            run_jobs(service, [Job(list(range(cases.VOCAB)), params)])
    whole, trimmed = seen
    assert len({draft[0] for draft in whole.values()}) > 3
    assert sum(trimmed.get(before) == draft for before, draft in whole.items()) > 0.8 * len(whole)


class Form:
    """A grammar for models with no tokenizer. In turns, it forces two tokens, leaves a choice, and allows all."""

    TURNS = ([7], [9], [3, 5, 8], [3, 5], [5, 8], None, None)

    def __init__(self, vocab_size):
        self.length, self.size_bytes = 0, vocab_size // 8 + 1

    def allowed(self, ahead):
        return self.TURNS[(self.length + ahead) % len(self.TURNS)]

    def mask(self):
        return self.allowed(0) and sum(1 << token for token in self.allowed(0)).to_bytes(self.size_bytes, "little")

    def advance(self, token):
        assert self.count_allowed([token])
        self.length += 1

    def forced(self):
        return [7, 9][self.length % len(self.TURNS) :]

    def count_allowed(self, tokens):
        return next((i for i, token in enumerate(tokens) if token not in (self.allowed(i) or [token])), len(tokens))


def run_in_forms(service, jobs):
    """The last two, which hit the cache, get a grammar."""
    add, vocab_size = service.engine.add, service.plan.circuit.vocab_size
    service.engine.add = lambda one: add(replace(one, constraint=Form(vocab_size)) if one.params.seed > 2 else one)
    return run_jobs(service, jobs)


def run_with_and_without(target, drafter, *, is_joined=False, **options):
    """Requests share prefixes, arrive apart and run out of blocks. A bias makes even a random drafter often right.

    With `is_joined`, both lookups draft too.
    """
    params = SamplingParams(max_tokens=30, ignore_eos=True, logprobs=5, logit_bias=dict.fromkeys((3, 5), 30))
    prompts = [TOKENS[:length] for length in (1, 40, 70, 45, 70)]
    jobs = [Job(p, replace(params, seed=i, temperature=i % 2 * 1.5), 6 * i) for i, p in enumerate(prompts)]
    with open_service(target, max_context=128, speculate="off", prefix_cache=False, **options) as service:
        expected = run_in_forms(service, jobs)
    assert expected[-1].token_ids[7:9] == [7, 9]
    options |= {"max_context": 128, "kv_tokens": 160, "prefill_chunk": 24, "draft_head": drafter, "draft_tokens": 4}
    with open_service(target, **options, **{"draft_memory": "1MiB"} if is_joined else {"speculate": "mtp"}) as service:
        poison(service)
        *lookups, head = service.engine.speculator.drafters
        after_verify, outcomes = head.after_verify, []
        head.after_verify = lambda some: (outcomes.extend(some), after_verify(some))
        results = run_in_forms(service, jobs)
    assert list(map(output_of, results)) == list(map(output_of, expected))
    assert len(lookups) == 2 * is_joined
    assert 0 < sum(each.num_accepted for each in outcomes) < sum(each.num_drafted for each in outcomes)
    served = {each.context._handle.params.seed for each in outcomes if each.num_drafted}
    assert served & {3, 4} if is_joined else len(served) == len(jobs)  # lookups may outbid it for a whole request
    assert any(result.stats.cached_tokens for result in results[-2:])


@pytest.mark.parametrize("name", cases.CASES)
def test_no_token_changes(folders, name):
    run_with_and_without(*folders[name], weights="q4", kv_cache_dtype="q8")


@pytest.mark.parametrize("name", ["dspark-gated", "dflash", "assistant"], ids=["paged", "recurrent", "rings"])
def test_no_token_changes_in_a_chain_with_both_lookups(folders, name):
    run_with_and_without(*folders[name], is_joined=True)


def test_an_assistant_changes_no_token_of_a_gemma_with_experts_and_keys_for_values(tmp_path):
    target, config = cases.write_target(tmp_path / "model", "gemma4-moe"), cases.CASES["assistant"][1]
    layers = config["text_config"] | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    run_with_and_without(
        target,
        cases.write_drafter(tmp_path / "drafter", target, config | {"text_config": layers}),
    )


def test_every_family_with_one_residual_stream_takes_a_block_drafter(random_model, tmp_path):
    circuit, config = load_circuit(random_model), json.loads(json.dumps(cases.CASES["dflash2"][1]))
    config |= {"hidden_size": circuit.width, "vocab_size": circuit.vocab_size}
    config["dflash_config"] |= {"conv_group_size": 8, "selector_top_k": circuit.vocab_size, "target_layer_ids": [0, 1]}
    if circuit.family in ("Kimi K3", "Qwen3.8-Flash-Next", "Inkling-2"):
        with pytest.raises(OutriderError, match="reads one residual stream"):
            cases.write_drafter(tmp_path / "drafter", random_model, config)
        return
    for index, x in enumerate(circuit.forward.layer_inputs):
        norms = [y for y in circuit.forward.values if isinstance(y.op, ops.RmsNorm) and y.inputs[0] is x]
        assert f"layers.{index}." in norms[0].inputs[1].op.weight.name
    run_with_and_without(random_model, cases.write_drafter(tmp_path / "drafter", random_model, config))


def test_no_token_changes_under_a_grammar_at_an_adaptive_depth(tmp_path):
    config = cases.speculators("dspark", cases.CASES["dspark"][1]["transformer_layer_config"], markov_rank=8)
    config["transformer_layer_config"] = config["transformer_layer_config"] | {"hidden_size": 256, "vocab_size": 2048}
    drafter = cases.write_drafter(tmp_path / "drafter", TINY, config | {"draft_vocab_size": 2048})
    params, outputs = SamplingParams(regex="[abc]{40}", seed=1, max_tokens=50, logprobs=2), []
    for options in ({"speculate": "off"}, {"draft_head": drafter}, {"draft_head": drafter, "draft_tokens": 3}):
        with open_service(TINY, max_context=128, **options) as service:
            simulate_clock(service)
            outputs.append(output_of(run_jobs(service, [Job(service.prompts.from_raw("import"), params)])[0]))
    assert outputs[0] == outputs[1] == outputs[2]


@pytest.mark.parametrize("name", ["dflash", "dflash2", "dflash2-speculators", "dspark-rnn", "assistant"])
def test_drafts_depend_on_neither_the_cache_nor_batch_mates(folders, name, tmp_path):
    def drafts(jobs, **options):
        with open_service(folders[name][0], **EXACT, draft_head=folders[name][1], draft_tokens=3, **options) as service:
            poison(service)
            seen = watch_drafts(service)
            return seen, run_jobs(service, jobs)[-1].stats.cached_tokens

    job = Job(TOKENS[:75], replace(GREEDY, max_tokens=12))
    cold, _ = drafts([job], prefix_cache=False)
    others = [Job(TOKENS[:70], replace(GREEDY, max_tokens=1)), Job(TOKENS[5:9], replace(GREEDY, max_tokens=40), 2)]
    from_memory, from_disk = (
        drafts([*others, replace(job, arrival=4)], cache_dir=tmp_path),
        drafts([job], cache_dir=tmp_path),
    )
    for seen, cached_tokens in (from_memory, from_disk):
        assert cached_tokens >= 60
        assert cold.items() <= seen.items()


@pytest.mark.parametrize("name", ["dflash", "assistant"])
def test_a_guess_has_the_noise_of_its_own_position(folders, name):
    """So hot that only the noise counts, and every guess is right."""
    params = SamplingParams(temperature=1e4, top_k=0, top_p=1, seed=3, max_tokens=40, ignore_eos=True)
    with open_service(folders[name][0], **EXACT, draft_head=folders[name][1], draft_tokens=4) as service:
        [result] = run_jobs(service, [Job(TOKENS[:3], params)])
    assert result.stats.accepted_tokens == result.stats.drafted_tokens > 25


def split_off_the_head(folder, work, kind="F32"):
    """The whole file, and the two that the converter's --no-mtp and --mtp make."""
    keys, tensors = gguf_cases.convert(folder)
    prefix = keys["general.architecture"]
    blocks = keys[f"{prefix}.block_count"]
    ends = ("token_embd.weight", "output_norm.weight", "output.weight")
    head = {name: values for name, values in tensors.items() if name.startswith((f"blk.{blocks - 1}.", *ends))}
    body = {name: values for name, values in tensors.items() if not name.startswith(f"blk.{blocks - 1}.")}
    head_keys = {key: value for key, value in keys.items() if ".ple." not in key and "per_layer_input" not in key}
    files = {"whole": (keys, tensors), "model": (keys, body), "mtp-model": (head_keys, head)}
    return [gguf_cases.write_gguf(work / f"{name}.gguf", *parts, kind) for name, parts in files.items()]


@pytest.mark.parametrize("family", ["qwen35", "qwen35-moe", "qwen3-next", "glm", "nemotron", "qwen4"])
def test_an_mtp_file_drafts_as_the_head_within_the_model_does(family, tmp_path):
    folder = cases.write_target(tmp_path / "folder", family)
    whole, model, head = split_off_the_head(folder, tmp_path)
    expected = drafts_along_the_text(whole, None)
    converted = [(folder, cases.ORACLE / "mtp-qwen35.gguf")] if family == "qwen35" else []
    for target, drafter in [(model, None), (folder, head), *converted]:  # the first finds it
        drafts = drafts_along_the_text(target, drafter)
        assert drafts.keys() == expected.keys()
        for anchor, (guesses, scores) in drafts.items():
            assert guesses == expected[anchor][0]
            np.testing.assert_allclose(scores, expected[anchor][1], atol=1e-3, rtol=0)
    run_with_and_without(model, head)


def test_a_quantised_drafter_keeps_its_blocks_and_changes_no_bit_of_a_target_that_has_none(tmp_path):
    folder = cases.write_target(tmp_path / "folder", "qwen35")
    _, _, head = split_off_the_head(folder, tmp_path, "Q4_0")
    with open_service(folder, draft_head=head, max_context=128) as service:
        stored = service.plan.target.layout.workload.stored
        assert {weight.name[:4] for weight, form in stored.items() if form.type == "Q4_0"} == {"mtp."}
    run_with_and_without(folder, head)


def test_an_mtp_file_changes_no_token_under_a_schema_or_after_hits_in_memory_and_on_disk(tmp_path):
    _, model, _ = split_off_the_head(TINY, tmp_path)
    schema = {"type": "array", "items": {"type": "string", "maxLength": 12}, "minItems": 3}
    params = [SamplingParams(temperature=t, seed=1, max_tokens=30, logprobs=2, json_schema=schema) for t in (0, 0.9)]

    def run(**options):
        with open_service(model, max_context=160, **options) as service:
            simulate_clock(service)
            prompt = service.prompts.from_raw("names = ['name', 'value', 'self']\n" * 7 + "names = ")
            assert bool(service.plan.circuit.draft) == (options.get("speculate") != "off")
            return [run_jobs(service, [Job(prompt, each)])[0] for each in params]

    expected = run(speculate="off", prefix_cache=False)
    results = run(speculate="mtp", draft_tokens=3, cache_dir=tmp_path / "cache") + run(cache_dir=tmp_path / "cache")
    assert list(map(output_of, results)) == list(map(output_of, expected)) * 2
    assert [result.stats.cached_tokens > 32 for result in results] == [False, True, True, True]
    assert all(result.stats.drafted_tokens > result.stats.accepted_tokens > 0 for result in results[:2])


def test_an_mtp_file_is_accepted_as_often_as_in_llama_cpp(tmp_path):
    _, model, _ = split_off_the_head(TINY, tmp_path)
    with open_service(model, **EXACT, draft_tokens=1) as service:
        [result] = run_jobs(
            service, [Job(service.prompts.from_raw("import os\nimport sys\n"), replace(GREEDY, max_tokens=64))]
        )
    assert (result.stats.drafted_tokens, result.stats.accepted_tokens) == (42, 21)
