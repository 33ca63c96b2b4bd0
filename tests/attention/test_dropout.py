import jax
import numpy as np
import pytest

from tests.attention import harness
from tests.attention.harness import make_input, make_layer, make_variables, packed, padded


@pytest.mark.parametrize(
    ("name", "path", "masks", "causal"),
    [
        ("random", "blocks", padded(), True),
        ("factorized_random", "whole", {}, False),
        ("random+dot_product", "whole", padded(), True),
        ("random+dot_product", "blocks", padded(), True),
        ("factorized_dense", "accelerator", packed(), False),
    ],
)
def test_every_path_applies_the_same_pattern(name, path, masks, causal):
    harness.check(make_layer(name, causal=causal, dropout_rate=0.3), path, masks)


def test_the_pattern_drops_at_the_rate_and_keeps_the_mean():
    pattern = np.asarray(harness.dropout_pattern(make_layer("random", dropout_rate=0.2), 100))
    np.testing.assert_allclose(np.unique(pattern), [0, 1.25])
    assert (pattern == 0).mean() == pytest.approx(0.2, abs=0.01)
    assert not np.array_equal(pattern[0], pattern[1])


def test_dropout_needs_a_key_follows_it_and_is_the_same_for_the_batch():
    layer, x = make_layer("dense", dropout_rate=0.5), make_input()[[0, 0]]

    @jax.jit
    def outputs(variables):
        first, second = ({"dropout": jax.random.key(seed)} for seed in range(2))
        return (
            make_layer("dense").apply(variables, x),
            layer.apply(variables, x),
            layer.apply(variables, x, rngs=first, deterministic=True),
            layer.apply(variables, x, rngs=first),
            layer.apply(variables, x, rngs=second),
        )

    plain, keyless, deterministic, first, second = jax.device_get(outputs(make_variables(layer)))
    np.testing.assert_array_equal(keyless, plain)
    np.testing.assert_array_equal(deterministic, plain)
    np.testing.assert_allclose(first[0], first[1], atol=1e-6)
    assert not np.allclose(first, plain, atol=0.01)
    assert not np.allclose(first, second, atol=0.01)
