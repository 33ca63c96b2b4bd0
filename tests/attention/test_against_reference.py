"""Values and gradients of every variant, on every path."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from synth_flax.synthesizers.registry import VARIANTS
from tests.attention import harness
from tests.attention.harness import (
    EVERY_VARIANT,
    MIXTURES,
    check,
    make_input,
    make_layer,
    packed,
    padded,
)


@pytest.mark.parametrize("name", EVERY_VARIANT)
def test_causal_and_padded_in_blocks(name):
    check(make_layer(name, causal=True), "blocks", padded())


@pytest.mark.parametrize("name", EVERY_VARIANT)
def test_bidirectional_and_packed_in_blocks(name):
    check(make_layer(name), "blocks", packed())


@pytest.mark.parametrize("name", [*VARIANTS, MIXTURES[-1]])
def test_bidirectional_padded_and_short_with_biases(name):
    layer = make_layer(name, position_bias="relative", use_bias=True, head_dim=5)
    check(layer, "whole", padded(9), make_input(9))


@pytest.mark.parametrize("name", VARIANTS)
def test_causal_packed_and_short_with_recency_and_dropout(name):
    layer = make_layer(name, causal=True, position_bias="recency", dropout_rate=0.3)
    check(layer, "whole", packed(11), make_input(11))


@pytest.mark.parametrize("name", [*VARIANTS, MIXTURES[0]])
def test_bfloat16(name):
    index = EVERY_VARIANT.index(name)
    path, masks = [("blocks", padded()), ("whole", {}), ("blocks", packed())][index % 3]
    layer = make_layer(name, causal=index % 2 == 0)
    y, gradients = check(layer, path, masks, make_input().astype(jnp.bfloat16))
    assert y.dtype == jnp.bfloat16
    assert gradients["params"]["value"]["kernel"].dtype == np.float32


@pytest.mark.parametrize(
    ("name", "path", "masks", "length", "options"),
    [
        ("dot_product", "blocks", None, 11, {"scale_logits": False}),
        ("dot_product", "accelerator", padded, 10, {"causal": True, "position_bias": "relative"}),
        ("dense", "accelerator", None, 13, {"position_bias": "recency"}),
        ("factorized_dense", "accelerator", padded, 12, {"max_length": 12}),
        ("random", "blocks", None, 11, {"causal": True, "position_bias": "relative"}),
        ("random", "accelerator", packed, 11, {"causal": True, "position_bias": "relative"}),
        ("factorized_random", "whole", None, 13, {"position_bias": "recency"}),
        ("random+dense:sum", "blocks", packed, 10, {"causal": True, "position_bias": "recency"}),
        ("random+dot_product", "whole", None, 1, {"max_length": 1, "position_bias": "relative"}),
    ],
)
def test_other_combinations(name, path, masks, length, options):
    check(make_layer(name, **options), path, masks(length) if masks else {}, make_input(length))


def test_a_batch_of_one_whose_segment_ids_alone_mark_the_padding():
    masks = {"segment_ids": packed()["segment_ids"][2:3]}
    check(make_layer("factorized_random+dot_product"), "blocks", masks, make_input()[:1])


@pytest.mark.parametrize("name", ["random", "random+dot_product"])
def test_a_length_that_takes_the_default_blocks(name):
    layer = make_layer(name, causal=True, max_length=263, position_bias="relative")
    check(layer, "whole", padded(263), make_input(263))


@pytest.mark.parametrize(
    ("name", "masks"), [("dense", padded), ("factorized_dense+dot_product", packed)]
)
def test_tiles_large_enough_for_the_compiler_to_fuse(name, masks):
    check(make_layer(name, causal=True, max_length=256), "whole", masks(256), make_input(256))


@pytest.mark.parametrize(
    ("path", "tile"), [("whole", (2, 13)), ("blocks", (1, 5)), ("accelerator", (2, 5))]
)
def test_the_harness_reaches_each_path(path, tile):
    layer = make_layer("dot_product")
    program = harness.forward_and_backward(layer, path)
    traced = harness.equations(program, harness.make_variables(layer), make_input(), {})
    shapes = {each.outvars[0].aval.shape for each in traced if each.primitive.name == "exp"}
    heads, queries = tile
    assert max(shapes) == (harness.BATCH, heads, queries, harness.MAX_LENGTH)


@pytest.mark.parametrize(
    ("name", "path", "masks", "groups"),
    [
        ("dot_product", "whole", packed, 2),
        ("dense+dot_product", "blocks", padded, 1),
        ("random", "blocks", padded, 2),
        ("local_dot_product", "whole", packed, 2),
    ],
)
def test_grouped_heads_with_rotation_and_norms(name, path, masks, groups):
    modern = {"rotary": True, "query_key_norm": True, "query_key_value_bias": True, "head_dim": 5}
    layer = make_layer(name, causal=True, num_heads=4, num_kv_heads=groups, **modern)
    check(layer, path, masks())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["dense", "random", "local_random", "local_dot_product+random"])
def test_gradients_keep_their_types_when_jax_has_float64(name, dtype):
    layer = make_layer(name, causal=True, position_bias="relative")
    variables, x = harness.make_variables(layer), make_input().astype(dtype)
    with jax.enable_x64():
        program = jax.jit(harness.forward_and_backward(layer, "blocks"))
        y, gradients = program.lower(variables, x, padded()).out_info
    assert y.dtype == gradients["x"].dtype == dtype
