import shutil
from dataclasses import replace

import pytest

from benchmarks import memory, race
from benchmarks.speculation import Insider
from benchmarks.work_dir import WorkDir
from outrider import LLM, SamplingParams
from tests.support import TINY


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(memory, "DRAFTING", memory.DRAFTING | {"threads": 1, "memory": "1GiB", "draft_memory": "8MiB"})
    monkeypatch.setattr(memory, "LONGEST_TALK", 12)
    monkeypatch.setattr(memory, "LONGEST_REPLY", 12)
    monkeypatch.setattr(memory, "TALK_SEQS", 4)
    monkeypatch.setattr(race, "TURN_SECONDS", 0.001)


def test_no_question_that_is_measured_is_among_the_other_chats():
    talk, questions = ((memory.PROMPTS / f"{name}.txt").read_text().splitlines() for name in ("talk", "questions"))
    assert not set(talk) & set(questions)


def test_the_other_chats_are_written_once_and_a_race_starts_from_them(tmp_path, monkeypatch):
    shutil.copytree(TINY, tmp_path / "tiny")
    lengths, chat_batch = [], LLM.chat_batch

    def counted(*arguments):
        results = chat_batch(*arguments)
        lengths.extend(len(result.token_ids) for result in results)
        return results

    monkeypatch.setattr(LLM, "chat_batch", counted)
    [folder] = {memory.learnt_folder(WorkDir(tmp_path), "tiny", 101) for _ in range(2)}
    assert sum(lengths) == 101
    [file] = folder.glob("memory-*/*")
    before, params = file.read_bytes(), SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    with memory.racing(TINY, folder) as running:
        results, lap = running.run([[5, 6], [7]], [params, replace(params, max_tokens=5)])
        remembered = running.drafted._service.engine.speculator.drafters[1]._shares[""].memory.save(1 << 20)
    assert ([len(result.token_ids) for result in results], lap.num_tokens) == ([12, 5], 15)
    assert len(remembered) > len(before)
    assert file.read_bytes() == before


def test_a_step_counts_even_if_a_drafted_token_ends_the_reply():
    params = SamplingParams(temperature=0, max_tokens=12)
    with LLM(TINY, threads=1, speculate="off", max_context=64) as llm:
        prompt = llm._service.raw_token_ids("import os\nimport")
        [plain] = llm.generate([prompt], params)
        stop = llm._service.prompts.tokenizer.decode(plain.token_ids[:4])
    insider = Insider(prompt + plain.token_ids)
    insider.depth = 8
    with LLM(TINY, threads=1, speculate=insider, draft_tokens=8, max_context=64) as llm:
        entrant = race.Entrant(llm, [prompt], [replace(params, stop=[stop])])
        [result] = entrant.finish()
    assert (result.stats.accepted_tokens, entrant.num_steps) == (3, 1)


def test_a_session_is_compared_with_its_first_run():
    with memory.racing(TINY, None) as running:
        figures = memory.agent(running, "coding")
    assert 0 < figures["share of the tokens that repeat"] <= 1
    assert figures["tokens a step, in replies that repeat"] > 1
