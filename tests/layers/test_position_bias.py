import numpy as np
import pytest

from synth_flax.layers.positions import PositionBias, relative_buckets
from tests import reference


@pytest.mark.parametrize("causal", [True, False])
def test_buckets_have_t5s_edges(causal):
    offsets = np.arange(-300, 301)
    np.testing.assert_array_equal(
        relative_buckets(offsets, causal), reference.t5_buckets(offsets, causal)
    )


def test_later_keys_take_the_upper_buckets_or_none():
    offsets = np.array([-1000, -64, -16, -8, -1, 0, 1, 8, 16, 64, 1000])
    assert relative_buckets(offsets, False).tolist() == [15, 14, 10, 8, 1, 0, 17, 24, 26, 30, 31]
    assert relative_buckets(offsets, True).tolist() == [31, 26, 16, 8, 1, 0, 0, 0, 0, 0, 0]


def test_recency_slopes():
    offsets = PositionBias("recency", num_heads=4, max_length=3, causal=False).apply({}).offsets
    expected = -np.outer([1, 0.35, 0.125, 0.044], [2, 1, 0, 1, 2])
    np.testing.assert_allclose(offsets, expected, rtol=0.02)
