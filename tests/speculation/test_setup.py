"""Which drafters run, what they reserve, and what is refused."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from outrider import LLM, OutriderError, SamplingParams, load_circuit
from outrider.speculation import Proposer
from outrider.state import StateDtype, StateInputs, VerifyInputs, plan_state
from tests.support import TINY
from tests.support.random_model import write_random_model
from tests.support.stepping import assert_nothing_is_held, open_service


def test_auto_uses_what_the_model_has(random_models):
    def names(family, **options):
        with open_service(random_models[family], **options) as service:
            return service.plan.drafter_names

    assert names("llama") == ["ngram", "memory"]
    assert names("qwen35") == ["ngram", "memory", "mtp"]
    assert names("llama", draft_model=random_models["qwen35"]) == ["ngram", "memory", "draft model"]
    assert names("qwen35", draft_tokens=0) == []


def test_mtp_needs_a_head(random_models):
    with pytest.raises(OutriderError, match="has no MTP head"):
        LLM(random_models["llama"], speculate="mtp")


def test_a_head_that_only_the_config_has(tmp_path):
    file = write_random_model(tmp_path, "qwen35") / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(file).items() if not name.startswith("mtp.")}, file)
    with open_service(tmp_path) as service:
        assert service.plan.drafter_names == ["ngram", "memory"]
    with pytest.raises(OutriderError, match="has no MTP head"):
        LLM(tmp_path, speculate="mtp")


def test_a_draft_model_with_another_number_of_tokens(random_models):
    with pytest.raises(OutriderError, match=r"another vocabulary.*203 tokens, and the target 2,048"):
        LLM(TINY, draft_model=random_models["llama"])


def test_a_draft_model_with_other_tokens(tmp_path):
    file = shutil.copytree(TINY, tmp_path / "draft") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(OutriderError, match=r"another vocabulary.* 2 of the target's"):
        LLM(TINY, draft_model=file.parent)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculate": "draft"}, "needs a draft_model"),
        ({"speculate": "ngram", "draft_model": TINY}, "must be auto or draft"),
        ({"speculate": "draft", "draft_head": TINY}, "needs a draft_model"),
        ({"speculate": "ngram", "draft_head": TINY}, "must be auto or mtp"),
        ({"draft_model": TINY, "draft_head": TINY}, "Choose one"),
        ({"draft_tokens": 5, "max_draft_tokens": 4}, "above max_draft_tokens"),
        ({"speculate": Proposer}, "speculate must be"),
    ],
)
def test_options_that_do_not_go_together_are_refused_before_the_model_is_opened(options, message, tmp_path):
    with pytest.raises(OutriderError, match=message):
        LLM(tmp_path / "absent", **options)


@pytest.mark.parametrize("guess", [(2048,), (-1,), ("a",), (1, 2.0), (1, "high")])
def test_a_proposers_mistake_is_named_and_the_engine_goes_on(guess):
    class Broken(Proposer):
        def propose(self, drafts):
            drafts[0].add(*guess)

    with LLM(TINY, speculate=Broken(), draft_tokens=2, threads=1) as llm:
        with pytest.raises(OutriderError, match="The proposer"):
            llm.generate("import", SamplingParams(max_tokens=9, temperature=0))
        assert len(llm.generate("import", SamplingParams(max_tokens=2, temperature=0))[0].token_ids) == 2
        assert_nothing_is_held(llm._service.engine)


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [(lambda llm: sys.exit("bye"), RuntimeError, "bye"), (lambda llm: llm.logits([1]), OutriderError, "cannot call")],
)
def test_a_proposer_that_exits_or_calls_its_own_llm_hangs_nothing(act, error, message):
    class Rash(Proposer):
        def propose(self, drafts):
            act(llm)

    with LLM(TINY, speculate=Rash(), draft_tokens=2, threads=1) as llm:
        with pytest.raises(error, match=message):
            llm.generate("import", SamplingParams(max_tokens=9, temperature=0))
        assert len(llm.generate("import", SamplingParams(max_tokens=2, temperature=0))[0].token_ids) == 2


def test_verify_pools_are_small_beside_the_recurrent_slots(tmp_path):
    shape = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 8, "linear_num_value_heads": 16}
    config = shape | {"model_type": "qwen3_5_text", "vocab_size": 9, "intermediate_size": 9, "mtp_num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))  # the state of Qwen3.5-0.8B
    formats = {"kv_cache_dtype": StateDtype.F16, "ssm_h_storage": StateDtype.F32}
    plan = plan_state(load_circuit(tmp_path), StateInputs(formats, 8, VerifyInputs(slots=8, max_draft_tokens=4)))
    sizes = {item.name: item.bytes for item in plan.items}
    assert sizes["recurrent"] == 8 * 18 * 16 * 128 * 128 * 4
    assert sizes["verify"] + sizes["verify_hidden"] < 0.4 * sizes["recurrent"]


def test_the_example_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["drafters.py", str(TINY)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/drafters.py"), run_name="__main__")
    assert capsys.readouterr().out.count("accepted") == 2
