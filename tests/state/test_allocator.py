import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider.state.allocator import Allocator


@given(st.lists(st.none() | st.sets(st.integers(0, 5), max_size=3), max_size=60))
def test_it_always_gives_the_lowest_free_index(moves):
    allocator, free = Allocator(6), set(range(6))
    for returned in moves:
        if returned is not None:
            allocator.release(returned - free)
            free |= returned
        elif free:
            assert allocator.take() == min(free)
            free.remove(min(free))
        assert allocator.num_free == len(free)


def test_misuse_is_loud():
    allocator = Allocator(1)
    index = allocator.take()
    with pytest.raises(RuntimeError, match="empty"):
        allocator.take()
    allocator.release([index])
    with pytest.raises(KeyError):
        allocator.release([index])
    assert allocator.num_free == 1
