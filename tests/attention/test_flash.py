"""The flash kernels: Pallas in its interpreter, and cuDNN's wrapper over XLA or on a GPU."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from synth_flax import mesh_axes
from synth_flax.attention import flash
from synth_flax.attention.mask import Mask
from synth_flax.attention.operands import Operands
from tests.attention import harness
from tests.attention.harness import make_input, make_layer, make_variables, packed, padded


def primitives(layer, x, masks):
    return harness.primitives(harness.forward_and_backward(layer), make_variables(layer), x, masks)


@pytest.mark.parametrize(
    ("name", "masks", "causal"),
    [
        ("dot_product", padded(), True),
        ("factorized_random+dot_product", {}, False),
        ("dot_product", packed(), False),
        ("dense", padded(), False),
    ],
)
def test_pallas_against_the_reference(name, masks, causal):
    layer = make_layer(name, causal=causal, kernel="pallas")
    with pltpu.force_tpu_interpret_mode():
        assert "pallas_call" in primitives(layer, make_input(), masks)
        harness.check(layer, "whole", masks)


def test_pallas_over_several_blocks_with_more_features_than_lanes():
    # Dense's bias makes 129 features, and three blocks of 128 cover the length.
    layer = make_layer(
        "dense", causal=True, kernel="pallas", max_length=260, num_heads=1, head_dim=128
    )
    masks = {name: mask[2:3] for name, mask in packed(260).items()}
    with pltpu.force_tpu_interpret_mode():
        harness.check(layer, "whole", masks, make_input(260)[:1])
        assert "pallas_call" in harness.primitives(layer.apply, make_variables(layer), make_input())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("random+dot_product", {}),
        ("factorized_dense", {}),
        ("dot_product", {"position_bias": "recency"}),
        ("dot_product", {"dropout_rate": 0.1}),
    ],
)
def test_pallas_is_passed_over_where_it_would_expand_or_drop_something(name, options):
    layer = make_layer(name, kernel="pallas", **options)
    assert "pallas_call" not in primitives(layer, make_input(), {})


@pytest.mark.parametrize(
    ("platform", "devices", "length", "expected"),
    [("tpu", 1, 128, True), ("tpu", 1, 64, False), ("gpu", 1, 128, False), ("tpu", 4, 128, False)],
)
def test_auto_takes_pallas_for_long_inputs_on_a_tpu_unless_several_have_no_mesh(
    monkeypatch, platform, devices, length, expected
):
    monkeypatch.setattr(mesh_axes, "target_platform", lambda: platform)
    monkeypatch.setattr(jax, "device_count", lambda: devices)
    layer = make_layer("dense", max_length=128)
    found = harness.primitives(layer.apply, make_variables(layer), make_input(length))
    assert ("pallas_call" in found) == expected


@pytest.fixture
def cudnn_calls(monkeypatch):
    """Runs cuDNN's wrapper over XLA, and notes each time that the compiled program reaches it."""
    calls, wrapper = [], functools.partial(flash.attend_with_cudnn, implementation="xla")

    def over_xla(*arguments):
        jax.debug.callback(lambda: calls.append(True))
        return wrapper(*arguments)

    monkeypatch.setattr(flash, "attend_with_cudnn", over_xla)
    return calls


@pytest.mark.parametrize(("name", "causal"), [("dot_product", True), ("dense", False)])
def test_the_cudnn_wrapper_takes_right_padding_and_leaves_holes_to_xla(cudnn_calls, name, causal):
    layer = make_layer(name, causal=causal, kernel="cudnn", dtype=jnp.bfloat16)
    harness.check(layer, "whole", padded(holes=True))
    jax.effects_barrier()
    assert not cudnn_calls
    harness.check(layer, "whole", padded(holes=False))
    jax.effects_barrier()
    assert cudnn_calls


@pytest.mark.parametrize(
    ("options", "masks", "expected"),
    [
        ({"dtype": jnp.bfloat16}, {}, True),
        ({"dtype": jnp.bfloat16}, packed(), False),
        ({"dtype": jnp.bfloat16, "head_dim": 128}, {}, False),
        ({"dtype": jnp.float32}, {}, False),
    ],
)
def test_cudnn_is_taken_only_where_it_fits(cudnn_calls, options, masks, expected):
    found = primitives(make_layer("dense", kernel="cudnn", **options), make_input(), masks)
    assert ("debug_callback" in found) == expected


@pytest.mark.parametrize("name", ["dot_product", "dense"])
@pytest.mark.parametrize("causal", [True, False])
def test_cudnn_against_the_reference(name, causal):
    if jax.default_backend() != "gpu":
        pytest.skip("needs a GPU, and JAX_PLATFORMS=cuda")
    layer = make_layer(name, causal=causal, kernel="cudnn", max_length=128, head_dim=16)
    x, masks = np.asarray(make_input(128), jnp.bfloat16), padded(128, holes=False)
    program = harness.compiled(layer, "whole").lower(make_variables(layer), x, masks)
    assert "cudnn" in program.as_text()
    harness.check(layer, "whole", masks, x)


def assert_equals_spelled_out(kernel, mask, length, key_heads, groups):
    """Four heads of queries. Returns the shapes of the arrays that a Pallas kernel was given."""
    shapes = [(2, heads, length, 8) for heads in (4, key_heads, groups, 4)]
    *inputs, cotangent = (harness.normal(shape, seed) for seed, shape in enumerate(shapes))

    def ours(query, key, value):
        return kernel(Operands(((query,),), ((key,),), None), value, mask)

    def spelled_out(query, key, value):
        key, value = (jnp.repeat(x, 4 // x.shape[1], axis=1) for x in (key, value))
        seen = mask.visible(jnp.arange(2), jnp.arange(length), jnp.arange(length))
        return jax.nn.softmax(query @ key.swapaxes(2, 3), where=seen) @ value

    def both_passes(function):
        output, pull_back = jax.vjp(function, *inputs)
        return output, pull_back(cotangent)

    # `True` picks Pallas's general interpreter. The TPU's own cannot run a kernel under `vmap`.
    with pltpu.force_tpu_interpret_mode(True):
        found, expected = jax.jit(lambda: (both_passes(ours), both_passes(spelled_out)))()
        chex.assert_trees_all_close(found, expected, atol=1e-4, rtol=1e-4)
        calls = [e for e in harness.equations(ours, *inputs) if e.primitive.name == "pallas_call"]
    return [operand.aval.shape for call in calls for operand in call.invars]


def two_rows(masks):
    """One with holes in it, and one with padding."""
    return {name: rows[1:3] for name, rows in masks.items()}


@pytest.mark.pod
@pytest.mark.parametrize(
    ("causal", "masks", "length", "window", "sinks"),
    [
        (True, {}, 384, 32, 0),
        (False, two_rows(packed(300)), 300, 3, 0),
        (True, two_rows(padded(300)), 300, 5, 2),
        (False, {}, 384, 130, 1),
    ],
)
def test_splash_keeps_to_the_window_and_the_sinks(causal, masks, length, window, sinks):
    mask = Mask.create(causal, **masks).replace(window=window, sinks=sinks)
    assert flash.fits_splash(mask)
    assert_equals_spelled_out(flash.attend_with_splash, mask, length, key_heads=1, groups=1)


def test_splash_does_not_fit_the_sinks_of_packed_rows():
    assert not flash.fits_splash(Mask.create(True, **packed()).replace(window=4, sinks=1))


@pytest.mark.pod
@pytest.mark.parametrize(("causal", "key_heads"), [(True, 2), (False, 2), (True, 4)])
def test_pallas_never_expands_groups(causal, key_heads):
    mask = Mask.create(causal, **two_rows(packed()))
    shapes = assert_equals_spelled_out(flash.attend_with_pallas, mask, 13, key_heads, groups=2)
    heads = [shape[1] for shape in shapes if len(shape) == 4 and shape[2] == flash.TPU_LANES]
    # Where each head has keys of its own, the kernel takes one head of each group at a time.
    assert heads[:3] == ([4, 2, 2] if key_heads == 2 else [2, 2, 2])


@pytest.mark.parametrize(("causal", "key_heads"), [(False, 2), (True, 4)])
def test_cudnn_gets_an_even_length_and_groups_as_they_are(monkeypatch, causal, key_heads):
    given, stock = set(), jax.nn.dot_product_attention

    def noting(query, key, value, *, implementation, **options):
        given.add((implementation, key.shape, value.shape))
        return stock(query, key, value, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", noting)
    assert_equals_spelled_out(flash.attend_with_cudnn, Mask(causal), 13, key_heads, groups=2)
    assert given == {("cudnn", (2, 14, 2, 8), (2, 14, 2, 8))}
