import pytest

from outrider import SamplingParams
from outrider.errors import OptionError
from outrider.server.routing import Router, cpus_per_replica, prefixes
from outrider.service import GenerationRequest
from outrider.text import Conversation

SYSTEM = {"role": "system", "content": "A long system prompt. " * 100}
BOTH = {0, 1}


def chat(*texts, salt=None):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return prefixes(GenerationRequest([Conversation([SYSTEM, *turns])], SamplingParams(cache_salt=salt)))


def test_conversations_spread_despite_one_system_prompt_and_then_stay():
    router = Router(2, slack=8)
    homes = {topic: router.choose(chat(topic), BOTH) for topic in "abcdef"}
    assert sorted(homes.values()) == [0, 0, 0, 1, 1, 1]
    router.busy[:] = 8, 0
    assert {topic: router.choose(chat(topic, "Yes.", "Why?"), BOTH) for topic in "fdbace"} == homes


@pytest.mark.parametrize("document", ["A document. " * 100, list(range(500))])
def test_questions_about_one_document_stay_together(document):
    router = Router(2, slack=8)
    requests = [GenerationRequest([document + document[:size]], SamplingParams()) for size in (3, 1, 7, 5)]
    assert {router.choose(prefixes(request), BOTH) for request in requests} == {0}


def test_a_conversation_leaves_a_replica_that_is_overloaded_or_down():
    router = Router(2, slack=8)
    assert router.choose(chat("a"), BOTH) == 0
    router.busy[0] = 9
    assert router.choose(chat("a", "b", "c"), BOTH) == 1
    router.busy[0] = 0
    assert router.choose(chat("a", "b", "c", "d", "e"), BOTH) == 1
    assert router.choose(chat("a", "b", "c", "d", "e"), {0}) == 0


def test_salts_share_no_prefix():
    assert not set(chat("a", "b", salt="x")) & set(chat("a", "b", salt="y"))


@pytest.mark.parametrize(
    ("free", "replicas", "each"), [([16, 16], 2, 16), ([16, 16], 3, 8), ([0, 16, 4], 2, 8), ([2], 3, 0.5)]
)
def test_replicas_divide_the_free_cpus(free, replicas, each):
    assert cpus_per_replica(free, replicas) == each


def test_a_cluster_with_no_room_is_refused():
    with pytest.raises(OptionError, match="0 free CPUs, too few for 2 replicas"):
        cpus_per_replica([0, 0], 2)
