import sys
from itertools import pairwise

import psutil
import pytest

from benchmarks.engines.agent import agent_timer, check_session
from benchmarks.errors import BenchmarkError
from benchmarks.servers import serve
from benchmarks.works import AGENT, Agent
from tests.support.random_model import write_random_model
from tests.support.systems import IS_WINE

SHORT = Agent(system_tokens=100, turns=2, added_tokens=40, answer_tokens=4)


def reply(prompt: int, cached: int, output: int = 4) -> dict:
    details = {"cached_tokens": cached}
    return {"usage": {"prompt_tokens": prompt, "completion_tokens": output, "prompt_tokens_details": details}}


def test_each_prompt_extends_the_last_and_sessions_share_nothing():
    prompts = AGENT.prompts(0)
    assert [len(prompt) for prompt in prompts] == list(range(1700, 3501, 200))
    assert all(later[: len(earlier)] == earlier for earlier, later in pairwise(prompts))
    assert prompts[0][0] != AGENT.prompts(1)[0][0]


def test_a_session_counts_what_was_computed():
    assert check_session(SHORT, [reply(140, 0), reply(180, 139)]) == {"prefilled": 181, "generated": 8}


@pytest.mark.parametrize("second", [reply(180, 0), reply(180, 179), reply(180, 139, output=3), reply(179, 139), {}])
def test_a_session_that_did_other_work_is_refused(second):
    with pytest.raises(BenchmarkError, match=r"Turn 2 should have 180|no token counts"):
        check_session(SHORT, [reply(140, 0), second])


def test_our_server_does_the_work_of_each_session_and_is_stopped(tmp_path):
    model = write_random_model(tmp_path, "qwen35", vocab_size=49152)
    with serve([sys.executable, "-m", "outrider", "serve", model, "--threads=1", "--speculate=off"]) as server:
        timer = agent_timer(server)
        assert [timer(SHORT).counts for _ in range(2)] == 2 * [{"prefilled": 181, "generated": 8}]
    assert not psutil.pid_exists(server.pid)
    if not IS_WINE:  # where a request to a killed server hangs
        with pytest.raises(BenchmarkError, match="no usable answer"):
            server.ask("/health")


def test_a_server_that_does_not_start_is_quoted():
    with (
        pytest.raises(BenchmarkError, match="did not start:\nno model"),
        serve([sys.executable, "-c", "exit('no model')"]),
    ):
        pass
