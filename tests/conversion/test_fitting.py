"""One layer's new logits, against a teacher whose attention is known."""

import dataclasses

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

from synth_flax import SynthesizerAttention
from synth_flax.attention.logits import Logits
from synth_flax.attention.mask import Mask
from synth_flax.conversion.fitting import (
    OUTPUT_KERNEL,
    Example,
    LayerFit,
    Matching,
    Weights,
    head_outputs,
    in_pieces,
    log_mean_attention,
)
from synth_flax.inference.attention_maps import LayerInput, LayerMaps
from synth_flax.layers.config import ModelConfig
from synth_flax.models.parameters import LayerAddress

CONFIG = ModelConfig(
    width=8,
    num_layers=1,
    num_heads=2,
    max_length=9,
    rank=2,
    window=3,
    sinks=1,
    position_bias="recency",
)
LENGTH = 6


def layer(variant, side, seed, spread):
    maps = LayerMaps.of(dataclasses.replace(CONFIG, attention=(variant,)), LayerAddress(side, 0))
    shapes = jax.eval_shape(maps.mixture.init, jax.random.key(0), np.zeros((1, 1, 8), "f"))
    rng = np.random.default_rng(seed)
    own = {k: rng.normal(0, spread, x.shape).astype("f") for k, x in flatten_dict(shapes).items()}
    return maps, Weights(own, np.asarray(maps.position_bias({}, LENGTH)))


def inputs(lengths, seed=0):
    x = np.random.default_rng(seed).normal(size=(len(lengths), LENGTH, 8)).astype("f")
    return LayerInput(x, np.arange(LENGTH) < np.array(lengths)[:, None])


def attention(maps, weights, batch):
    return np.asarray(jax.jit(maps.weights)(*weights, batch))


@pytest.mark.parametrize("side, variant", [("encoder", "random"), ("decoder", "fixed_random")])
def test_a_table_gives_the_mean_attention_of_real_tokens_with_the_bias_counted_once(side, variant):
    (teacher, taught), (student, start) = (
        layer("dot_product", side, 0, 0.5),
        layer(variant, side, 1, 1),
    )
    batch = inputs([6, 6, 6, 6, 4, 2, 0])
    own = LayerFit(teacher, student, steps=1)(taught, start, [batch])
    alone = [
        attention(teacher, taught, batch)[row, :, :n, :n]
        for row, n in enumerate(batch.valid.sum(1))
    ]
    mean = np.zeros((2, LENGTH, LENGTH))
    for i, j in np.ndindex(LENGTH, LENGTH):
        mean[:, i, j] = np.mean([one[:, i, j] for one in alone if one.shape[1] > max(i, j)], axis=0)
    found = attention(student, Weights(own, start.bias), batch)[0]
    np.testing.assert_allclose(found, mean / mean.sum(-1, keepdims=True), atol=1e-5)

    noisy = LayerInput(np.where(batch.valid[..., None], batch.x, 50), batch.valid)
    (table,), (again,) = (
        own.values(),
        LayerFit(teacher, student, 1)(taught, start, [noisy]).values(),
    )
    np.testing.assert_allclose(again, table, atol=1e-5)
    np.testing.assert_array_equal(table[:, 8, 4:9], table[:, 5, 1:6])  # Never reached.


def test_an_entry_that_few_examples_reach_leans_on_its_diagonal():
    counts = np.full((3, 3), 10)
    sums = np.full((1, 3, 3), 2.0)
    counts[2, 2], sums[0, 2, 2] = 1, 0.0
    expected = np.full((1, 3, 3), 0.2)
    expected[0, 2, 2] = 3 / 4 * 2 / 11
    np.testing.assert_allclose(np.exp(log_mean_attention(sums, counts)), expected)


@pytest.mark.parametrize(
    "before, after, share",
    [
        ("dot_product", "dense", 0.9),
        ("dot_product", "factorized_dense", 0.9),
        ("random", "factorized_random", 0.2),
        ("local_dot_product", "local_dense", 0.9),
        ("local_dot_product", "local_gated", 0.9),
        ("local_dense", "local_random", 0.95),
        ("random+dense", "fixed_random+dot_product", 0.5),
    ],
)
def test_fitting_brings_the_attention_nearer_on_text_it_has_not_seen(before, after, share):
    (teacher, taught), (student, start) = (
        layer(before, "decoder", 0, 1),
        layer(after, "decoder", 1, 0.2),
    )
    own = LayerFit(teacher, student, 100)(taught, start, [inputs([6] * 64, n) for n in range(4)])
    unseen = inputs([6] * 64, seed=9)
    wanted = attention(teacher, taught, unseen)

    def divergence(own):
        found = attention(student, Weights(own, start.bias), unseen)
        return (wanted * np.log((wanted + 1e-12) / (found + 1e-12))).sum()

    assert divergence(own) < share * divergence(start.own)
    assert jax.tree.map(np.shape, own) == jax.tree.map(np.shape, start.own)


def test_a_sink_that_the_teacher_ignores_starts_small_under_a_recency_bias():
    config = dataclasses.replace(CONFIG, window=32, attention=("local_random",))
    variant = LayerAddress("decoder", 0).mixture(config).parts["local_random"]
    distances = abs(np.subtract(*np.indices((128, 128))))
    mean = np.log(np.maximum(np.exp(-0.4 * distances), 1e-9))
    (table,) = variant.from_mean_attention((mean + 0.4 * distances)[None], {}).values()
    np.testing.assert_allclose(table, 0, atol=1e-3)


def test_the_weight_beyond_the_window_goes_to_the_sink():
    (teacher, taught), (student, start) = (
        layer("dot_product", "decoder", 0, 0),
        layer("local_random", "decoder", 1, 0),
    )
    flat, batch = np.zeros_like(taught.bias), inputs([6] * 2)
    own = LayerFit(teacher, student, 200)(
        Weights(taught.own, flat), Weights(start.own, flat), [batch]
    )
    # The teacher attends evenly. Its last two queries have one and two keys beyond sink and window.
    np.testing.assert_allclose(
        attention(student, Weights(own, flat), batch)[0, :, 5, 0], 0.4, atol=0.05
    )


def test_each_piece_of_a_long_row_begins_with_its_sink():
    maps, _ = layer("local_random", "decoder", 0, 1)
    x = np.arange(2 * 300.0).reshape(2, 300, 1)
    pieces = in_pieces(maps, LayerInput(x, np.arange(300) < np.array([[300], [130]])))
    assert pieces.x[:, :2, 0].tolist() == [[0, 1], [0, 129], [300, 301], [300, 429]]
    assert pieces.valid.sum(1).tolist() == [128, 128, 128, 2]


def taught_example(teacher, taught, batch):
    """Its padding has outputs that would ruin the matching if they counted."""
    heads = head_outputs(teacher, taught, Logits(), batch.x, Mask(True))
    return Example(batch, Mask(True), Logits(), np.where(batch.valid[..., None, None], heads, 1e3))


@pytest.mark.parametrize("groups", [1, 2])
def test_matching_brings_each_groups_output_nearer_on_unseen_text(groups):
    teacher, student = (
        SynthesizerAttention(variant, 4, causal=True, window=3, sinks=1, num_kv_heads=2)
        for variant in ("dot_product", "local_dense")
    )
    unseen, keys = inputs([6] * 64, seed=9).x, jax.random.split(jax.random.key(0))
    taught = flatten_dict(jax.jit(teacher.init)(keys[0], unseen))
    start = flatten_dict(jax.jit(student.init)(keys[1], unseen))
    start[OUTPUT_KERNEL] = taught[OUTPUT_KERNEL]
    examples = [taught_example(teacher, taught, inputs([6, 4] * 32, seed)) for seed in range(4)]
    own = Matching(student, groups, 300)(start, examples)

    def output(layer, weights, heads):
        kernel = weights[OUTPUT_KERNEL] * heads[:, None, None]
        return jax.jit(layer.apply)(unflatten_dict(weights | {OUTPUT_KERNEL: kernel}), unseen)

    for heads in np.eye(groups, dtype="f").repeat(4 // groups, 1):
        wanted = output(teacher, taught, heads)
        before, after = (np.square(output(student, x, heads) - wanted).mean() for x in (start, own))
        assert after < 0.3 * before


def test_a_head_is_matched_the_same_whatever_the_other_heads_are_taught():
    layer, x = SynthesizerAttention("local_dense", 2, causal=True, window=3), inputs([6] * 8)
    start = flatten_dict(jax.jit(layer.init)(jax.random.key(0), x.x))
    wanted = np.random.default_rng(0).normal(size=(8, LENGTH, 2, 4)).astype("f")
    first, second = (
        Matching(layer, 2, 1)(start, [Example(x, Mask(True), Logits(), each)])
        for each in (wanted, wanted * np.float32([[1], [-1]]))
    )
    for path in start:
        np.testing.assert_allclose(first[path][0], second[path][0], atol=1e-5)
    assert abs(first[OUTPUT_KERNEL][1] - second[OUTPUT_KERNEL][1]).max() > 1e-3


def test_matching_learns_a_gate_in_a_few_steps():
    layer, x = SynthesizerAttention("local_gated", 2, causal=True, window=3), inputs([6] * 64)
    start = flatten_dict(jax.jit(layer.init)(jax.random.key(0), x.x))
    gate = ("params", "logits", "local_gated", "output_gate", "kernel")
    taught = start | {gate: np.random.default_rng(0).normal(size=start[gate].shape).astype("f")}
    own = Matching(layer, 1, 60)(start, [taught_example(layer, taught, x)])
    assert np.corrcoef(own[gate].ravel(), taught[gate].ravel())[0, 1] > 0.7
    assert own[gate].std() > 0.3
