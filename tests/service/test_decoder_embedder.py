"""A decoder whose files say how to pool it embeds, and still does all that it would do without them."""

import json
import shutil
from threading import Event

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from outrider import LLM, SamplingParams
from outrider.errors import RequestError
from outrider.loading import Progress
from outrider.options import EngineOptions
from outrider.service import need_pooling, open_service
from tests.support import TINY
from tests.support.pooling_models import TEXTS, write_json, write_judge, write_modules

SMALL = {"threads": 1, "memory": "1GiB"}
GREEDY = SamplingParams(temperature=0, max_tokens=6)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_judge(tmp_path_factory.mktemp("plain"), tie_word_embeddings=False)


@pytest.fixture
def pooled(plain, tmp_path):
    return write_modules(shutil.copytree(plain, tmp_path / "pooled"), pooling={"pooling_mode": "mean"})


def written(llm):
    return llm.generate(TEXTS[0], GREEDY)[0].token_ids, llm.logits(TEXTS[0]).tolist()


@pytest.fixture(scope="module")
def expected(plain):
    with LLM(plain, **SMALL) as llm:
        return written(llm)


def test_one_engine_writes_and_embeds(pooled, expected):
    with LLM(pooled, **SMALL) as llm:
        before = llm.embed(TEXTS)
        assert written(llm) == expected
        llm.generate([llm.tokenize(text) for text in TEXTS], GREEDY)  # a hit would leave rows out of the mean
        np.testing.assert_array_equal(llm.embed(TEXTS), before)


def test_texts_to_embed_stay_out_of_the_prefix_cache_and_survive_preemption(pooled):
    texts = ["same beginning " * 7 + str(number) for number in range(70)]
    options = EngineOptions(**SMALL, max_context=128, kv_tokens=160, prefill_chunk=48)
    with open_service(pooled, options, Progress(False)) as service, LLM(pooled, **SMALL, max_seqs=1) as alone:
        np.testing.assert_array_equal(need_pooling(service).embed(texts).values, alone.embed(texts))
        assert service.engine.cache.index.used_blocks == 0


def test_a_hybrid_has_the_same_bits_in_any_chunks(tmp_path):
    model = write_modules(shutil.copytree(TINY, tmp_path / "model"), pooling={"pooling_mode": ["mean", "lasttoken"]})
    texts = ["import os\n" * count for count in (1, 30, 31, 90)]
    with LLM(model, **SMALL, prefill_chunk=24) as together, LLM(model, **SMALL, prefix_cache=False) as alone:
        np.testing.assert_array_equal(together.embed(texts), np.concatenate([alone.embed(text) for text in texts]))


def test_a_request_is_cancelled_in_the_middle_of_a_text(pooled, monkeypatch):
    cancelled, may_go_on = Event(), Event()
    with open_service(pooled, EngineOptions(**SMALL, prefill_chunk=16), Progress(False)) as service:
        step = service.engine.runner.step
        monkeypatch.setattr(service.engine.runner, "step", lambda b: (cancelled.set(), may_go_on.wait(), step(b))[-1])
        try:
            with pytest.raises(RequestError, match="cancelled"):
                need_pooling(service).embed("a" * 140, cancelled=cancelled)
        finally:
            may_go_on.set()


@pytest.mark.parametrize(
    ("filename", "change", "error"),
    [
        ("modules.json", lambda modules: [*modules, {"type": "models.LSTM", "path": "3"}], "LSTM"),
        ("modules.json", lambda _: {"a": 1}, "damaged"),
        ("config.json", lambda config: config | {"auto_map": {"AutoModel": "own.Model"}}, "their own code"),
    ],
)
def test_files_that_it_cannot_embed_by_do_not_stop_it_writing(pooled, expected, filename, change, error):
    write_json(pooled / filename, change(json.loads((pooled / filename).read_text())))
    with LLM(pooled, **SMALL) as llm:
        assert written(llm) == expected
        with pytest.raises(RequestError, match=f"cannot embed.*{error}"):
            llm.embed("a")


def test_saved_with_no_head_it_only_embeds(pooled):
    with LLM(pooled, **SMALL) as llm:
        vectors = llm.embed(TEXTS)
    tensors = load_file(pooled / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file({name.removeprefix("model."): values for name, values in tensors.items()}, pooled / "model.safetensors")
    with LLM(pooled, **SMALL) as llm:
        np.testing.assert_array_equal(llm.embed(TEXTS), vectors)
        for write in (llm.generate, llm.logits):
            with pytest.raises(RequestError, match="no LM head"):
                write("a")
