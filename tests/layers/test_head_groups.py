"""Layers whose heads have several variants, and stacks whose layers have their own windows."""

import dataclasses
import re
from unittest import mock

import chex
import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import AxisType

from synth_flax.errors import UserError
from synth_flax.layers.config import ModelConfig
from synth_flax.layers.layer_groups import regroup_layers
from synth_flax.models.flops import training_flops
from synth_flax.models.networks import Decoder
from synth_flax.models.parameters import LayerAddress
from synth_flax.models.shapes import cache_bytes_by_layer, variable_shapes
from synth_flax.runtime.configuring import read_config
from synth_flax.synthesizers.registry import VARIANTS, HeadGroup, head_groups
from synth_flax.testing import check_variant
from synth_flax.transfer.heads import join_heads
from tests import reference
from tests.attention import harness
from tests.attention.harness import make_input, make_layer, make_variables, packed, padded
from tests.models.test_networks import variables_of
from tests.synthesizers.own_variants import Convolved, Windowed

MIXED = "dot_product|local_gated|dot_product"
HEADS = {"num_heads": 6, "num_kv_heads": 3, "head_dim": 4}
CONFIG = ModelConfig(width=12, num_layers=1, max_length=13, window=3, sinks=2, **HEADS)


def decoder(*variants, **changes):
    return Decoder(dataclasses.replace(CONFIG, attention=variants, **changes), 11)


def test_query_heads_go_with_their_keys_and_a_short_list_repeats():
    assert head_groups("dense | local_dense", 8, 4) == (
        HeadGroup("dense", (0, 1, 4, 5), (0, 2)),
        HeadGroup("local_dense", (2, 3, 6, 7), (1, 3)),
    )
    assert decoder("dense|dense|dense") == decoder("dense")


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("dense|random", "lists 2 variants, which does not divide a layer's 3 heads"),
        ("dense|dense", "lists 2 variants"),
        ("dense|random+dense|dense", "only a whole layer can be a mixture"),
        ("dense||dense", "unknown attention variant ''"),
    ],
)
def test_a_list_of_heads_that_cannot_be_obeyed_is_refused(variant, message):
    for make in (decoder, lambda name: make_layer(name, **HEADS)):
        with pytest.raises(UserError, match=message):
            make(variant)


@pytest.mark.parametrize(
    ("variant", "masks", "options"),
    [
        (MIXED, padded(), {"causal": True, "rotary": True, "position_bias": "recency"}),
        ("local_dot_product|fixed_random|dense", packed(), {"position_bias": "relative"}),
    ],
)
def test_values_and_gradients_match_the_reference(variant, masks, options):
    layer = make_layer(variant, **HEADS, query_key_norm=True, use_bias=True, **options)
    harness.check(layer, "whole", masks)


def test_a_callers_mask_and_bias_reach_their_own_heads():
    layer, x = make_layer(MIXED, **HEADS), make_input()
    variables, bias = make_variables(layer), harness.normal((1, 6, 13, 13))
    mask = harness.normal(bias.shape, seed=1) > -1
    apply = jax.jit(layer.apply, static_argnames="return_weights")
    _, weights = apply(variables, x, mask=mask, bias=bias, return_weights=True)
    expected = reference.weights(layer, variables, x[0], allowed=mask[0], bias=bias[0])
    np.testing.assert_allclose(weights[0], expected, atol=1e-5)


def test_joined_weights_give_the_sum_of_each_whole_layers_own_heads():
    x, wholes, expected = make_input(), {}, 0
    for number, group in enumerate(head_groups(MIXED, 6, 3)):
        whole = make_layer(group.variant, **HEADS, query_key_norm=True)
        flat = {path: (1 + number) * y for path, y in flatten_dict(make_variables(whole)).items()}
        wholes[group.variant], output = flat, ("params", "output", "kernel")
        own_output = flat[output] * np.isin(np.arange(6), group.heads)[:, None, None]
        expected += reference.attention(whole, unflatten_dict(flat | {output: own_output}), x)
    config = decoder(MIXED, query_key_norm=True).config
    joined = unflatten_dict(join_heads(config, LayerAddress("decoder", 0), wholes))
    found = jax.jit(make_layer(MIXED, **HEADS, query_key_norm=True).apply)(joined, x)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")
def test_a_mesh_that_divides_only_one_groups_heads_equals_one_device():
    variant = "dot_product|local_gated|dot_product|local_dot_product"
    layer = make_layer(variant, num_heads=4, causal=True, position_bias="recency")
    arguments = make_variables(layer), make_input(12), packed(12)
    expected = harness.run(layer, "whole", *arguments)
    mesh = jax.make_mesh((2, 2, 2), ("data", "tensor", "sequence"), (AxisType.Auto,) * 3)
    with jax.set_mesh(mesh):
        found = jax.device_get(jax.jit(harness.forward_and_backward(layer))(*arguments))
    chex.assert_trees_all_close(found, expected, atol=1e-4, rtol=1e-4)


def test_each_group_costs_its_share_of_a_whole_layers_cache_and_flops():
    def costs(variant):
        network = decoder(variant)
        return np.array([*cache_bytes_by_layer(network), training_flops(network, 2, 0, 13)])

    assert (3 * costs(MIXED) == 2 * costs("dot_product") + costs("local_gated")).all()
    assert (costs(MIXED)[0] < costs("dot_product")[0]).all()


def test_a_step_copies_no_cache():
    layer = make_layer(MIXED, **HEADS, causal=True, max_length=101, window=37, sinks=0)
    variables, x = harness.variable_shapes(layer), make_input(1)
    _, caches = jax.eval_shape(lambda own: layer.apply(own, x, method="prefill"), variables)
    assert [cache.values.shape[1:3] for cache in caches] == [(2, 101), (1, 37)]
    step = jax.jit(lambda own, old: layer.apply(own, x, old, method="decode"), donate_argnums=1)
    program = step.lower(variables, caches).compile().as_text()
    assert not re.findall(r"f32\[4,\d,(?:101|37),4\]\S* copy\(", program)


@pytest.mark.parametrize("method", ["decode", "extend"])
def test_a_cache_for_another_number_of_groups_is_refused(method):
    layer, x = make_layer(MIXED, **HEADS, causal=True), make_input(1)
    variables = harness.variable_shapes(layer)
    _, caches = jax.eval_shape(lambda own: layer.apply(own, x, method="prefill"), variables)
    for wrong in caches[0], (*caches, caches[0]):
        with pytest.raises(UserError, match=r"a cache for each of its 2 groups of heads, not \d"):
            jax.eval_shape(lambda own, y: layer.apply(own, x, y, method=method), variables, wrong)


def test_a_list_of_windows_must_suit_the_encoder_too():
    config = ModelConfig(num_layers=2, num_decoder_layers=3, window=(1, 2, 3))
    with pytest.raises(UserError, match="3 windows for an encoder of 2 layers"):
        config.windows("encoder")


def test_only_layers_with_the_same_heads_and_window_are_scanned_together():
    plain = decoder(MIXED, num_decoder_layers=3, window=(2, 2, 4))
    scanned = decoder(MIXED, num_decoder_layers=3, window=(2, 2, 4), scan=True, remat=True)
    stacked = regroup_layers(variables_of(plain), like=variable_shapes(scanned))
    layers = stacked["params"]["decoder"]
    assert layers["layers_0_to_1"]["attention"]["logits"]["local_gated"]["bias"].shape == (2, 2, 4)
    assert layers["layer_2"]["attention"]["logits"]["local_gated"]["bias"].shape == (2, 6)
    batch = {"inputs": np.arange(11)[None]}
    expected = jax.jit(plain.apply)(variables_of(plain), batch)
    np.testing.assert_allclose(jax.jit(scanned.apply)(stacked, batch), expected, atol=1e-4)


def test_the_window_is_one_number_or_a_list_that_repeats():
    def model(window):
        return read_config("demo", ["model.num_layers=4", f"model.window={window}"]).model

    assert model("8").window == model("8,8").window == model("[8]").window == 8
    assert model("8,1e2").windows("decoder") == (8, 100, 8, 100)
    for window, message in [
        ("1,2,3", "model.window lists 3 windows for a decoder of 4 layers"),
        ("0", "model.window must be at least 1, not 0"),
        ("4,0", "model.window must be at least 1, not 0"),
        ("4,wide", "model.window must be a whole number, not 'wide'"),
        ("4,1e9", "model.window must be at most"),
        ("[]", "model.window needs a value"),
    ]:
        with pytest.raises(UserError, match=message):
            model(window)


def test_variants_of_a_users_own_can_be_groups_and_decode():
    others = ["batch", "causality", "padding", "packing", "gradients", "fast_path"]
    with mock.patch.dict(VARIANTS, convolved=Convolved, windowed=Windowed):
        check_variant("convolved|windowed", causal=True, skip=others)
