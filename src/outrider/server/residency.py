"""Decides which models are in memory. It touches no model, clock or thread: its caller does what it says."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import Generic, NamedTuple, TypeVar

Model = TypeVar("Model", bound=Hashable)


class Room(NamedTuple):
    """Bytes of the host's memory and of a GPU's."""

    host: int
    gpu: int = 0

    def holds(self, other: "Room") -> bool:
        return self.host >= other.host and self.gpu >= other.gpu

    def plus(self, others: Iterable["Room"], sign: int = 1) -> "Room":
        rooms = list(others)
        return Room(self.host + sign * sum(r.host for r in rooms), self.gpu + sign * sum(r.gpu for r in rooms))


@dataclass(eq=False)
class Resident(Generic[Model]):
    """A model that has room, from the start of its load to the end of its unload."""

    model: Model
    room: Room
    used_at: int = 0
    num_users: int = 0
    is_loading: bool = True
    is_unloading: bool = False

    @property
    def is_idle(self) -> bool:
        return not (self.num_users or self.is_loading or self.is_unloading)


@dataclass(eq=False)
class Claim(Generic[Model]):
    """A request's need of a model. The room must lie within the budget."""

    model: Model
    room: Room
    resident: Resident[Model] | None = None  # once it is granted. The model may still be loading


@dataclass
class Moves(Generic[Model]):
    """What the caller is to do now."""

    loads: list[Resident[Model]] = field(default_factory=list)
    unloads: list[Resident[Model]] = field(default_factory=list)
    grants: list[Claim[Model]] = field(default_factory=list)


class Residency(Generic[Model]):
    """The models that share a budget, and the claims that wait for them.

    The oldest claim that finds no room chooses who leaves: idle models first, and the least recently used. If it must
    wait for busy ones, those get no new claims, so no claim waits for ever. Later claims pass it only if they cost it
    nothing. A model that comes in is granted to all that wait for it.
    """

    def __init__(self, budget: Room) -> None:
        self.residents: dict[Model, Resident[Model]] = {}
        self.waiting: list[Claim[Model]] = []
        self._budget, self._ticks = budget, count(1)
        self._making_room: tuple[Model, list[Resident[Model]]] | None = None  # for whom, and who is to leave

    def claim(self, claim: Claim[Model]) -> None:
        self.waiting.append(claim)

    def release(self, claim: Claim[Model]) -> None:
        """Ends a claim, granted or not."""
        if claim.resident:
            claim.resident.num_users -= 1
            claim.resident.used_at = next(self._ticks)
        else:
            self.waiting.remove(claim)

    def remove(self, resident: Resident[Model]) -> None:
        """Frees the room of one that has been unloaded, or has failed to load."""
        del self.residents[resident.model]

    def decide(self) -> Moves[Model]:
        """Call it after every change."""
        moves = Moves[Model]()
        spare = self._budget.plus((each.room for each in self.residents.values()), -1)
        leaving: list[Resident[Model]] | None = None  # once a claim has found no room
        for claim in self.waiting.copy():
            resident = self.residents.get(claim.model)
            if claim.resident:
                continue
            if resident:
                is_held_back = resident in (leaving or ()) or resident.is_unloading
                if not is_held_back:
                    self._grant(claim, resident, moves)
                elif leaving is None:  # it keeps its place, and the room, until that has gone
                    leaving, self._making_room = [], None
            elif spare.holds(claim.room):
                resident = self.residents[claim.model] = Resident(claim.model, claim.room)
                moves.loads.append(resident)
                spare = spare.plus([claim.room], -1)
                for other in [other for other in self.waiting if other.model == claim.model]:
                    self._grant(other, resident, moves)
            elif leaving is None:
                leaving, left = self._make_room(claim, spare, moves)
                spare = Room(*map(min, spare, left))
        if leaving is None:
            self._making_room = None
        return moves

    def _grant(self, claim: Claim[Model], resident: Resident[Model], moves: Moves[Model]) -> None:
        self.waiting.remove(claim)
        claim.resident, resident.used_at = resident, next(self._ticks)
        resident.num_users += 1
        moves.grants.append(claim)

    def _make_room(self, claim: Claim[Model], free: Room, moves: Moves[Model]) -> tuple[list[Resident[Model]], Room]:
        """Those that are to leave for the claim, and what will then be spare."""
        staying = [each for each in self.residents.values() if not each.is_unloading]
        free = free.plus(each.room for each in self.residents.values() if each.is_unloading)
        leaving = _fewest(staying, free, claim.room)
        is_possible_now = all(each.is_idle for each in leaving)
        if not is_possible_now and self._making_room and self._making_room[0] == claim.model:
            chosen = [each for each in self._making_room[1] if each in staying]
            if free.plus(each.room for each in chosen).holds(claim.room):
                leaving = chosen  # or busy models could each be chosen in turn, and none ever finish
        self._making_room = claim.model, leaving
        for each in leaving if is_possible_now else ():
            each.is_unloading = True
            moves.unloads.append(each)
        return leaving, free.plus(each.room for each in leaving).plus([claim.room], -1)


def _fewest(residents: list[Resident[Model]], free: Room, needed: Room) -> list[Resident[Model]]:
    """Those that must leave. Any may stay that the others make room without, the last to be used first."""
    leaving = sorted(residents, key=lambda each: (not each.is_idle, each.used_at))
    for resident in leaving[::-1]:
        if free.plus(each.room for each in leaving if each is not resident).holds(needed):
            leaving.remove(resident)
    return leaving
