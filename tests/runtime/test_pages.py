"""The recycler, which serves large outputs and what a backward pass needs."""

import numpy as np
import pytest

from stridewise.runtime.pages import Recycler


@pytest.mark.parametrize(
    ("takes_larger", "size", "is_reused"),
    [(False, 100, True), (False, 99, False), (True, 99, True), (True, 101, False)],
)
def test_a_dropped_block_is_used_again_if_its_size_serves(takes_larger, size, is_reused):
    recycler = Recycler("A test", takes_larger=takes_larger)
    recycler.take(100).fill(7)
    np.testing.assert_array_equal(recycler.take(size), np.full(size, 7 * is_reused))


def test_two_blocks_take_turns_if_each_outlives_the_request_for_the_next():
    recycler, held = Recycler("A test", takes_larger=True), None
    for step in range(1, 6):
        held = recycler.take(100)[10:]
        assert held[0] == max(step - 2, 0)
        held.fill(step)


def test_no_bytes_can_be_taken():
    recycler = Recycler("A test", takes_larger=True)
    assert [len(recycler.take(size)) for size in (0, 0, 5, 0)] == [0, 0, 5, 0]
