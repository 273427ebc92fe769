"""Published drafters beside grammars, images, adapters, embeddings, prompt logprobs and exported prefixes."""

import copy
from dataclasses import replace

import numpy as np
import pytest

from outrider import LLM, OutriderError, SamplingParams, load_circuit
from outrider.text import Conversation
from tests.images import cases as image_cases
from tests.support import drafter_cases as cases
from tests.support.drafter_cases import TOKENS
from tests.support.pooling_models import TEXTS, write_judge, write_modules
from tests.support.stepping import Job, open_service, output_of, poison, run_jobs

SMALL = {"threads": 1, "memory": "1GiB", "max_context": 128, "max_seqs": 2}
PARAMS = SamplingParams(seed=0, max_tokens=20, ignore_eos=True, logprobs=2)


def write_drafter_for(target, kind, folder):
    """One of the cases, in the target's sizes."""
    circuit, config = load_circuit(target), copy.deepcopy(cases.CASES[kind][1])
    if kind == "assistant":
        layers = image_cases.CONFIGS["gemma4-small"]["text_config"]
        kept = ("hidden_size", "num_hidden_layers", "layer_types", "num_kv_shared_layers", "use_double_wide_mlp")
        own = {key: config["text_config"][key] for key in kept}
        config["text_config"] = layers | own | {"hidden_size_per_layer_input": 0}
        config["backbone_hidden_size"] = circuit.width
    else:
        config.get("transformer_layer_config", config).update(hidden_size=circuit.width, vocab_size=circuit.vocab_size)
        config |= {"draft_vocab_size": circuit.vocab_size, "aux_hidden_state_layer_ids": [0, 1]}
    return cases.write_drafter(folder, target, config)


@pytest.mark.parametrize(
    ("case", "kind"),
    [("smolvlm", "dspark-rnn"), ("qwen35", "dflash"), ("gemma4-large", "dflash2"), ("gemma4-small", "assistant")],
)
def test_no_token_changes_with_images_grammars_scores_and_preemption(tmp_path, case, kind):
    target = image_cases.write_checkpoint(tmp_path / "model", case)
    drafter = write_drafter_for(target, kind, tmp_path / "drafter")
    chats = [image_cases.CHAT, image_cases.CHAT[:1], [image_cases.user("Hello")]]
    plain = replace(PARAMS, max_tokens=70)
    grammar = replace(plain, ignore_eos=False, regex="[ab]{20} and then [abc]{38}")
    kinds = [plain, grammar, replace(grammar, temperature=0), replace(plain, prompt_logprobs=1)]

    def run(**options):
        with open_service(target, **options) as service:
            poison(service)
            prompts = [service.prompts.build(Conversation(chat)) for chat in chats]
            return run_jobs(service, [Job(prompts[i % 3], kinds[i % 4], 2 * i) for i in range(8)])

    expected = run(speculate="off", prefix_cache=False)
    results = run(draft_head=drafter, speculate="mtp", draft_tokens=3, kv_tokens=384, prefill_chunk=33)
    assert [(output_of(r), r.prompt_logprobs) for r in results] == [(output_of(r), r.prompt_logprobs) for r in expected]
    for count in ("preemptions", "cached_tokens", "accepted_tokens"):
        assert any(getattr(result.stats, count) for result in results), count


def test_embeddings_are_the_same_beside_a_block_drafter(tmp_path):
    model = write_modules(write_judge(tmp_path / "m", tie_word_embeddings=False), pooling={"pooling_mode": "mean"})
    with LLM(model, **SMALL) as llm:
        expected = llm.embed(TEXTS[:2])
    write_drafter_for(model, "dflash", tmp_path / "m-DFlash")
    with LLM(model, **SMALL) as llm:
        assert llm._service.plan.circuit.draft_block
        np.testing.assert_array_equal(llm.embed(TEXTS[:2]), expected)


@pytest.mark.parametrize("kind", ["dflash2", "dspark-rnn", "assistant"])
def test_a_blob_has_nothing_of_other_requests_and_moves_to_an_engine_with_no_drafter(tmp_path, kind):
    target, drafter = cases.write_case(tmp_path, kind)
    with LLM(target, **SMALL, speculate="off") as llm:
        bare, [expected] = llm.export_prefix(TOKENS[:70]), llm.generate([TOKENS[:70]], PARAMS)
    with LLM(target, **SMALL, draft_head=drafter, draft_tokens=3) as llm:
        blob = llm.export_prefix(TOKENS[:70], cache_salt="a")
        for salt in "cd":
            llm.generate([TOKENS[20:]] * 2, replace(PARAMS, cache_salt="b"))
            assert llm.export_prefix(TOKENS[:70], cache_salt=salt) == blob
        llm.import_prefix(bare)
        results = llm.generate([TOKENS[:70]], PARAMS)
    with LLM(target, **SMALL, speculate="off") as llm:
        llm.import_prefix(blob)
        results += llm.generate([TOKENS[:70]], PARAMS)
    assert [(output_of(result), result.stats.cached_tokens) for result in results] == [(output_of(expected), 69)] * 2


def test_an_adapted_model_shares_no_state_with_its_base_whatever_drafts(tmp_path):
    pytest.importorskip("peft")
    from tests.support.adapters import write_adapter

    target, drafter = cases.write_case(tmp_path, "dspark-gated")
    write_adapter(target, tmp_path / "lora")
    with LLM(target, **SMALL) as llm:
        blob = llm.export_prefix(TOKENS[:70])
    outputs = []
    for options in ({"speculate": "off"}, {"draft_head": drafter, "draft_tokens": 3}):
        with LLM(target, **SMALL, **options, lora=tmp_path / "lora") as llm:
            assert llm._service.plan.target.circuit.adapter
            with pytest.raises(OutriderError, match="another model"):
                llm.import_prefix(blob)
            outputs += map(output_of, llm.generate([TOKENS[:70]], PARAMS))
    assert outputs[0] == outputs[1]
