"""Lets the models of one process take turns at the cores. Each has threads for all of them, which spin as they wait."""

import threading
import time
from collections.abc import Callable

_LEAD_SECONDS = 0.05  # that one may get ahead of another. Each change of turn costs some spinning


class Turns:
    """The cores, for `width` models at a time. Those that have work get equal time, however long their steps are."""

    def __init__(self, width: int = 1, clock: Callable[[], float] = time.perf_counter) -> None:
        self._width, self._clock = width, clock
        self._changed = threading.Condition()
        self._holders: dict[Turn, float] = {}  # each with the time up to which it has been charged
        self._waiting: list[Turn] = []
        self._front = 0.0  # the time that was used by whoever last began a turn

    def take(self, turn: "Turn") -> None:
        with self._changed:
            if turn in self._holders:
                self._charge(turn)
                if all(turn.used_seconds <= other.used_seconds + _LEAD_SECONDS for other in self._waiting):
                    self._holders[turn] = self._clock()
                    self._front = max(self._front, turn.used_seconds - _LEAD_SECONDS)
                    return
            turn.used_seconds = max(turn.used_seconds, self._front)  # rest earns no credit
            self._waiting.append(turn)
            self._hand_out()
            self._changed.wait_for(lambda: turn in self._holders or turn.is_closed)
            if turn in self._waiting:
                self._waiting.remove(turn)

    def leave(self, turn: "Turn") -> None:
        with self._changed:
            if turn in self._holders:
                self._charge(turn)
            self._hand_out()

    def _charge(self, turn: "Turn") -> None:
        turn.used_seconds += self._clock() - self._holders.pop(turn)

    def _hand_out(self) -> None:
        while self._waiting and len(self._holders) < self._width:
            turn = min(self._waiting, key=lambda turn: turn.used_seconds)
            self._waiting.remove(turn)
            self._holders[turn], self._front = self._clock(), max(self._front, turn.used_seconds)
        self._changed.notify_all()


class Turn:
    """One model's place among the `Turns`. With none, it has the cores to itself."""

    def __init__(self) -> None:
        self.turns: Turns | None = None
        self.used_seconds, self.is_closed = 0.0, False

    def take(self) -> None:
        """Waits until the model may run a step. It keeps the cores until it asks again, or leaves."""
        if self.turns:
            self.turns.take(self)

    def leave(self) -> None:
        if self.turns:
            self.turns.leave(self)

    def close(self) -> None:
        """From now on, `take` does not wait. Any thread may call it."""
        self.is_closed = True
        self.leave()
