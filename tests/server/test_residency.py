"""Who is loaded and who waits, with no model and no clock."""

import random

import pytest

from outrider.server.residency import Claim, Residency, Room


class House:
    """A residency whose loads and unloads end at once."""

    def __init__(self, budget, **sizes):
        self.residency, self.sizes, self.unloaded = Residency(Room(budget)), sizes, []

    def claim(self, model):
        claim = Claim(model, Room(self.sizes[model]))
        self.residency.claim(claim)
        self.settle()
        return claim

    def release(self, claim):
        self.residency.release(claim)
        self.settle()

    def use(self, *models):
        for model in models:
            self.release(self.claim(model))

    def settle(self):
        while (moves := self.residency.decide()).loads or moves.unloads:
            for resident in moves.loads:
                resident.is_loading = False
            for resident in moves.unloads:
                self.unloaded.append(resident.model)
                self.residency.remove(resident)


def test_the_least_recently_used_leaves():
    house = House(10, a=5, b=5, c=5)
    house.use(*"abacbc")
    assert house.unloaded == ["b", "a"]


def test_an_idle_model_leaves_before_an_older_busy_one():
    house = House(10, a=5, b=5, c=5)
    house.claim("a")
    house.use("b", "c")
    assert house.unloaded == ["b"]


def test_none_leaves_that_need_not():
    house = House(10, small=1, big=8, other=8)
    house.use("small", "big", "other")
    assert house.unloaded == ["big"]


def test_only_the_model_that_must_leave_is_held_back():
    house = House(11, a=5, b=5, c=5, tiny=1)
    first, _ = house.claim("a"), house.claim("b")
    waiting, behind, passing, small = (house.claim(model) for model in ("c", "a", "b", "tiny"))
    assert [bool(claim.resident) for claim in (waiting, behind, passing, small)] == [False, False, True, True]
    house.release(first)
    assert (house.unloaded, bool(waiting.resident), behind.resident) == (["a"], True, None)


def test_a_claim_that_gives_up_holds_back_no_other():
    house = House(5, a=5, b=5)
    house.claim("a")
    waiting, behind = house.claim("b"), house.claim("a")
    house.release(waiting)
    assert behind.resident
    assert house.unloaded == []


def test_a_later_claim_does_not_take_the_room_that_an_earlier_one_waits_for():
    house = House(10, a=5, big=10, small=2)
    first = house.claim("a")
    big, small = house.claim("big"), house.claim("small")
    house.release(first)
    assert (bool(big.resident), small.resident) == (True, None)


@pytest.mark.parametrize("seed", range(40))
def test_under_endless_traffic_budgets_hold_and_no_claim_waits_long(seed):
    rng = random.Random(seed)
    budget, num_clients, slowest = Room(20, 10), 12, 6
    rooms = [Room(rng.randint(1, 20 if rng.random() < 0.3 else 9), rng.choice([0, 0, 4, 9])) for _ in range(6)]
    residency, due, asked_at, waits = Residency(budget), {}, {}, []
    for now in range(600):
        for item in [item for item, at in due.items() if at <= now]:
            if isinstance(item, Claim):
                if item.resident and item.resident.is_loading:
                    continue
                residency.release(item)
                del asked_at[item]
            elif item.is_unloading:
                residency.remove(item)
            else:
                item.is_loading = False
                if rng.random() < 0.1:  # it failed
                    residency.remove(item)
            del due[item]
        if residency.waiting and rng.random() < 0.05:  # a client leaves
            residency.release(claim := rng.choice(residency.waiting))
            del asked_at[claim]
        while len(asked_at) < num_clients:
            [model] = rng.choices(range(6), [30, 10, 3, 1, 1, 1])
            residency.claim(claim := Claim(model, rooms[model]))
            asked_at[claim] = now
        moves = residency.decide()
        assert not any(each.num_users or each.is_loading for each in moves.unloads)
        assert not any(claim.resident.is_unloading for claim in moves.grants)
        assert budget.holds(Room(0).plus(each.room for each in residency.residents.values()))
        due |= {item: now + rng.randint(1, slowest) for item in (*moves.loads, *moves.unloads, *moves.grants)}
        waits += [now - asked_at[claim] for claim in residency.waiting]
    # Each model that is ahead costs at most a load, an answer and an unload.
    assert 0 < max(waits) <= (len(rooms) + 1) * 3 * slowest
