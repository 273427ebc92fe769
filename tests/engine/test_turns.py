"""Models take turns at the cores. The clock moves only by the steps that they run."""

import threading

from outrider.engine.turns import Turn, Turns
from outrider.loading import Progress
from outrider.options import EngineOptions
from outrider.service import open_service
from tests.server.running import wait_until
from tests.support.pooling_models import TEXTS, write_embedder


def join(turns):
    turn = Turn()
    turn.turns = turns
    return turn


def test_short_steps_get_as_much_time_as_long_ones():
    steps, running = [], []
    turns = Turns(clock=lambda: sum(steps))

    def work(seconds, turn):
        while True:
            turn.take()
            if sum(steps) > 4:
                ended.set()
                return turn.leave()
            running.append(seconds)
            wait_until(lambda: turns._waiting or ended.is_set())  # so the other always has work
            overlaps.append(len(running))
            steps.append(running.pop())

    ended, overlaps = threading.Event(), []
    threads = [threading.Thread(target=work, args=(seconds, join(turns))) for seconds in (0.01, 0.3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert set(overlaps) == {1}
    assert abs(0.01 * steps.count(0.01) - 0.3 * steps.count(0.3)) < 0.4


def test_an_encoder_gives_way_after_each_layer_and_keeps_its_bits(tmp_path):
    model, asked = write_embedder(tmp_path, config={"num_hidden_layers": 3}), []
    with open_service(model, EngineOptions(threads=1), Progress(False)) as embedder:
        alone = embedder.embed(TEXTS).values
        turns = embedder.turn.turns = Turns()
        turns.take = asked.append
        assert (embedder.embed(TEXTS).values == alone).all()
    assert len(asked) == 1 + 3


def test_rest_earns_no_credit():
    now = [0.0]
    turns = Turns(clock=lambda: now[0])
    busy, rested = join(turns), join(turns)
    busy.take()
    now[0] = 100
    busy.take()
    busy.leave()
    rested.take()
    assert 99.9 < rested.used_seconds <= 100


def test_spare_cores_serve_a_second_model_and_closing_ends_a_wait():
    turns = Turns(width=2)
    first, second, third = (join(turns) for _ in range(3))
    first.take()
    second.take()
    waiting = threading.Thread(target=third.take)
    waiting.start()
    wait_until(lambda: turns._waiting)
    third.close()
    waiting.join()
    assert (list(turns._holders), turns._waiting) == ([first, second], [])
