"""The layer as its users meet it. Its numbers are checked in tests/attention."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from synth_flax import SynthesizerAttention
from tests import reference
from tests.attention import harness
from tests.attention.harness import make_input, make_layer, make_variables, packed, padded


def test_drops_into_a_linen_model_that_scans_and_rematerialises():
    options = {"variant": "fixed_random+dense", "num_heads": 2, "max_length": 13, "causal": True}
    valid = padded()["valid"]

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + SynthesizerAttention(**options, name="attention")(x, valid=valid), None

    model = nn.scan(nn.remat(Block), variable_axes={True: 0}, split_rngs={True: True}, length=2)()
    x = make_input()
    (y, _), variables = jax.device_get(jax.jit(model.init_with_output)(jax.random.key(0), x, None))
    stacked = {collection: tree["attention"] for collection, tree in variables.items()}
    for depth in range(2):
        own = jax.tree.map(lambda leaf, depth=depth: leaf[depth], stacked)
        x = x + reference.attention(SynthesizerAttention(**options), own, x, valid)
    np.testing.assert_allclose(y, x, atol=1e-4)


def test_new_masks_need_no_new_trace_and_may_be_integers():
    layer, x = make_layer("random"), make_input()
    variables = make_variables(layer)
    chex.clear_trace_counter()
    apply = jax.jit(chex.assert_max_traces(lambda *arguments: layer.apply(*arguments), n=1))
    for valid in padded(holes=True)["valid"], padded(holes=False)["valid"]:
        expected = reference.attention(layer, variables, x, valid)
        np.testing.assert_allclose(apply(variables, x, valid.astype(int)), expected, atol=1e-5)


def test_maps_over_an_outer_axis():
    layer = make_layer("random", causal=True)
    variables, x, valid = make_variables(layer), make_input(), padded()["valid"]
    variables["params"]["logits"]["random"]["table"][:, :, 3] = 200

    def apply(x, valid):
        with harness.taking("blocks"):
            return layer.apply(variables, x, valid)

    y = jax.jit(jax.vmap(apply))(x.reshape(2, 2, *x.shape[1:]), valid.reshape(2, 2, -1))
    expected = reference.attention(layer, variables, x, valid)
    np.testing.assert_allclose(np.reshape(y, x.shape), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "input_dtype", "expected"),
    [
        (None, jnp.bfloat16, jnp.bfloat16),
        (None, np.float64, np.float32),
        (None, np.int32, np.float32),
        (np.dtype(jnp.bfloat16), np.float32, jnp.bfloat16),
        ("float32", jnp.bfloat16, np.float32),
    ],
)
def test_the_output_follows_dtype_or_the_input_and_weights_stay_float32(
    dtype, input_dtype, expected
):
    layer = make_layer("fixed_random+factorized_random+dense+dot_product", dtype=dtype)
    x = make_input().astype(input_dtype)
    y, variables = jax.eval_shape(layer.init_with_output, jax.random.key(0), x)
    assert y.dtype == expected
    assert {leaf.dtype for leaf in jax.tree.leaves(variables)} == {np.dtype(np.float32)}


def test_head_dim_frees_the_width_from_the_number_of_heads():
    layer = make_layer("dense", num_heads=5, head_dim=7)
    y, variables = jax.eval_shape(layer.init_with_output, jax.random.key(0), make_input())
    chex.assert_equal_shape([y, make_input()])
    chex.assert_shape(variables["params"]["value"]["kernel"], (5, harness.WIDTH, 7))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variant": "dence"}, "did you mean 'dense'"),
        ({"mixing": "learnt"}, "did you mean 'learned'"),
        ({"position_bias": "relativ"}, "did you mean 'relative'"),
        ({"kernel": "palas"}, "did you mean 'pallas'"),
        ({"num_heads": 0}, "num_heads must be at least 1"),
        ({"max_length": 0}, "max_length must be at least 1"),
        ({"head_dim": 0}, "head_dim must be at least 1"),
        ({"rank": -1}, "rank must be at least 1"),
        ({"dropout_rate": 1.0}, "dropout_rate must be in"),
        ({"dropout_rate": -0.1}, "dropout_rate must be in"),
    ],
)
def test_bad_options_are_refused_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        SynthesizerAttention(**{"variant": "random", "num_heads": 2, "max_length": 8} | options)


@pytest.mark.parametrize(
    ("x", "masks", "message"),
    [
        (make_input()[0], {}, r"\[batch, length, width\]"),
        (make_input(0), {}, "non-empty"),
        (make_input()[..., :11], {}, "does not divide the width 11"),
        (make_input(9), padded(), r"valid must be \[batch, length\] = \(4, 9\)"),
        (make_input(), {"segment_ids": packed()["segment_ids"][0]}, "segment_ids must be"),
    ],
)
def test_bad_inputs_are_refused(x, masks, message):
    with pytest.raises(ValueError, match=message):
        make_layer("random").init(jax.random.key(0), x, **masks)
