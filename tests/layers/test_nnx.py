import functools

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from synth_flax.errors import UserError
from synth_flax.nnx import SynthesizerAttention

X = np.random.default_rng(0).normal(size=(2, 6, 8)).astype(np.float32)
call = nnx.jit(lambda layer, *arguments, **keywords: layer(*arguments, **keywords))


def build(seed=0):
    arguments = {"causal": True, "dropout_rate": 0.5, "in_features": 8, "rngs": nnx.Rngs(seed)}
    return SynthesizerAttention("fixed_random+factorized_random", 2, 6, rank=3, **arguments)


def test_it_gives_what_the_linen_layer_does_with_every_mask():
    layer, rng = build(), np.random.default_rng(1)
    layer.eval()
    masks = (np.arange(6) < np.array([[6], [5]]), np.array([[1, 1, 2, 2, 2, 2]] * 2))
    slow = {"mask": rng.random((6, 6)) < 0.8, "bias": rng.random((6, 6)), "return_weights": True}
    variables = nnx.to_pure_dict(nnx.state(layer, nnx.Not(nnx.RngState)))
    expected = jax.jit(functools.partial(layer.linen.apply, **slow))(variables, X, *masks)
    found = nnx.jit(lambda layer: layer(X, *masks, **slow))(layer)
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_eval_turns_dropout_off_and_train_turns_it_on():
    model = nnx.Sequential(build())
    first, second = call(model, X), call(model, X)
    assert not np.allclose(first, second)
    np.testing.assert_array_equal(call(nnx.Sequential(build()), X), first)
    viewed = call(nnx.view(model, deterministic=True), X)
    model.eval()
    np.testing.assert_array_equal(call(model, X), viewed)
    model.train()
    assert not np.allclose(call(model, X), viewed)


def test_a_call_can_bring_its_own_flag_and_keys():
    layer = build()
    first, second = (call(layer, X, rngs=nnx.Rngs(dropout=1)) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    off = nnx.jit(lambda layer: layer(X, deterministic=True))(layer)
    assert not np.allclose(first, off) and layer.rngs.count[...] == 0


def test_training_moves_every_parameter_and_not_the_fixed_table():
    layer = build()
    before = nnx.clone(layer)
    optimizer = nnx.Optimizer(layer, optax.adamw(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(layer, optimizer):
        optimizer.update(layer, nnx.grad(lambda layer: (layer(X) ** 2).sum())(layer))

    step(layer, optimizer)
    was, now = (nnx.to_pure_dict(nnx.state(each)) for each in (before, layer))
    assert not any(jax.tree.leaves(jax.tree.map(np.allclose, was["params"], now["params"])))
    table = now["constants"]["logits"]["fixed_random"]["table"]
    np.testing.assert_array_equal(table, was["constants"]["logits"]["fixed_random"]["table"])


def test_it_decodes_from_a_cache_after_a_split_and_a_merge():
    layer = build()
    layer.eval()
    structure, state = nnx.split(layer)
    assert structure == nnx.graphdef(nnx.view(build(seed=1), deterministic=True))

    @jax.jit
    def decoded(state):
        layer = nnx.merge(structure, state)
        first, cache = layer.prefill(X[:, :3])
        middle, cache = layer.extend(X[:, 3:5], cache)
        return first, middle, layer.decode(X[:, 5:], cache)[0]

    np.testing.assert_allclose(np.concatenate(decoded(state), 1), call(layer, X), atol=1e-5)


def test_another_width_is_refused():
    with pytest.raises(UserError, match="in_features is 8"):
        build()(X[..., :4])
