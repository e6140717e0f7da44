import jax
import numpy as np
import oracles
import pytest
from checking import assert_close

import jax_relax as rx

LOGITS = oracles.normal(0, 2, 3, 4, 5)


@pytest.mark.parametrize(("axis", "keepdims"), [(1, True), (-1, False), (0, False)])
def test_matches_numpy(axis, keepdims):
    for ours, theirs in (rx.argmax, np.argmax), (rx.argmin, np.argmin):
        assert_close(
            ours(LOGITS, axis, keepdims=keepdims), theirs(LOGITS, axis, keepdims=keepdims), 0
        )


def test_a_tuple_axis_gives_coordinates_in_its_own_order():
    rows, columns = np.unravel_index(LOGITS.reshape(2, 3, 20).argmax(axis=-1), (4, 5))
    assert_close(rx.argmax(LOGITS, (2, 3)), np.stack([rows, columns], axis=-1), 0)
    assert_close(rx.argmax(LOGITS, (-1, -2)), np.stack([columns, rows], axis=-1), 0)
    assert rx.argmax(LOGITS, (1, 3), keepdims=True).shape == (2, 1, 4, 1, 2)
    assert rx.argmax(LOGITS, (1,)).shape == (2, 4, 5, 1)


@pytest.mark.quick
def test_soft_coordinates_are_expectations_and_give_the_hard_ones_their_gradient():
    heatmap = LOGITS[0, 0]

    def expected(x):
        p = oracles.softmax(x.ravel()).reshape(4, 5)
        return np.array([p.sum(axis=1) @ np.arange(4), p.sum(axis=0) @ np.arange(5)])

    assert_close(rx.argmax(heatmap, (0, 1), hard=False), expected(heatmap))
    gradient = jax.grad(lambda x: (rx.argmax(x, (0, 1)) * np.float32([1, -2])).sum())(heatmap)
    assert_close(gradient, oracles.gradient(lambda x: expected(x) @ [1, -2], heatmap))


def test_neighbouring_tiny_floats_are_told_apart():
    tiny = np.finfo(np.float32).tiny
    assert rx.argmax(np.float32([tiny, np.nextafter(tiny, np.float32(1))])) == 1
    assert rx.argmax(np.float32([-0.0, 0.0])) == 0
