import dataclasses
import functools

import chex
import jax
import numpy as np
import pytest

from synth_flax.data.batching import collate
from synth_flax.data.encoding import NO_TOKENS, Pair, Shape
from synth_flax.layers.config import ModelConfig
from synth_flax.layers.layer_groups import regroup_layers, unstack_layers
from synth_flax.models.flops import training_flops
from synth_flax.models.networks import Classifier, Decoder, EncoderDecoder

VOCAB, LENGTH = 11, 12
small = functools.partial(ModelConfig, width=8, num_layers=2, num_heads=2, max_length=LENGTH)
WRITERS = {
    "convolutional": Decoder(
        small(attention=("random", "dense"), feed_forward="convolutional", use_bias=True), VOCAB
    ),
    "modern": Decoder(
        small(
            attention=("local_random", "dot_product"),
            window=2,
            sinks=1,
            num_kv_heads=1,
            position_embedding="rotary",
            query_key_norm=True,
            norm_position="after",
            activation="silu",
        ),
        VOCAB,
    ),
    "mixed_heads": Decoder(
        small(
            attention=("local_gated|dot_product", "random|local_dot_product"),
            window=(2, 3),
            sinks=1,
            position_bias="relative",
        ),
        VOCAB,
    ),
    "encoder_decoder": EncoderDecoder(
        small(
            encoder_attention=("factorized_random",),
            decoder_attention=("random+dot_product",),
            num_decoder_layers=1,
            position_bias="relative",
            position_embedding="sinusoidal",
            feed_forward="gated",
            norm="rms",
            tie_embeddings=False,
        ),
        VOCAB,
    ),
    "synthetic_cross_attention": EncoderDecoder(
        small(
            attention=("local_random",),
            window=2,
            num_layers=1,
            num_decoder_layers=2,
            cross_attention=("none", "random+dense"),
            length_ratio=0.8,
        ),
        VOCAB,
    ),
}


def pairs_for(network, lengths):
    rng = np.random.default_rng(0)
    reads = "encoder" in network.sides
    return [
        Pair(
            rng.integers(VOCAB, size=6 - n) if reads else NO_TOKENS, rng.integers(VOCAB, size=n + 1)
        )
        for n in lengths
    ]


def batch_of(network, rows, packed=False):
    return collate(rows, Shape(LENGTH * ("encoder" in network.sides), LENGTH), packed)


@functools.cache
def variables_of(network):
    """Far from their start, where tables are nearly flat and would hide a wrong position."""
    shapes = jax.eval_shape(network.init, jax.random.key(0), batch_of(network, [[]]))
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype("float32"), shapes)


def logits_of(network, batch, variables=None):
    return np.asarray(jax.jit(network.apply)(variables or variables_of(network), batch))


@pytest.mark.parametrize("network", WRITERS.values(), ids=WRITERS)
def test_a_packed_example_equals_the_example_alone(network):
    pairs = pairs_for(network, [3, 5, 2])
    alone = logits_of(network, batch_of(network, [[pair] for pair in pairs]))
    packed = logits_of(network, batch_of(network, [pairs], packed=True))
    expected = np.concatenate([alone[0, :3], alone[1, :5], alone[2, :2]])
    np.testing.assert_allclose(packed[0, :10], expected, atol=1e-4)


@pytest.mark.parametrize("network", WRITERS.values(), ids=WRITERS)
def test_cached_decoding_equals_the_full_pass_so_no_future_token_leaks(network):
    batch = batch_of(network, [[pair] for pair in pairs_for(network, [5, 5, 5])])
    full, tokens = logits_of(network, batch), batch["inputs"]
    run = functools.partial(jax.jit(network.apply, static_argnames="method"), variables_of(network))
    memory, rows, lengths = run(batch, method="encode"), np.arange(3), np.array([1, 3, 2])
    logits, states = run(tokens[:, :3], np.arange(3) < lengths[:, None], memory, method="prefill")
    for _ in range(3):
        np.testing.assert_allclose(logits, full[rows, lengths - 1], atol=1e-4)
        logits, states = run(tokens[rows, lengths], states, memory, method="step")
        lengths = lengths + 1


@pytest.mark.parametrize("network", WRITERS.values(), ids=WRITERS)
def test_a_prompt_in_ragged_chunks_equals_the_full_pass(network):
    batch = batch_of(network, [[pair] for pair in pairs_for(network, [5, 5, 5])])
    full, tokens = logits_of(network, batch), batch["inputs"]
    run = functools.partial(jax.jit(network.apply, static_argnames="method"), variables_of(network))
    memory, rows, lengths = run(batch, method="encode"), np.arange(3), np.array([2, 5, 4])
    valid = np.arange(6) < lengths[:, None]
    _, states = run(tokens[:, :3], valid[:, :3], memory, method="prefill")
    logits, states = run(tokens[:, 3:6], valid[:, 3:], states, memory, method="extend")
    np.testing.assert_allclose(logits[1:], full[rows, lengths - 1][1:], atol=1e-4)
    logits, _ = run(tokens[rows, lengths], states, memory, method="step")
    np.testing.assert_allclose(logits, full[rows, lengths], atol=1e-4)


def test_the_classifier_ignores_padding_and_reads_every_token():
    network = Classifier(small(attention=("random",), num_layers=1), VOCAB, num_classes=3)
    rows = [[Pair(np.array(ids), np.zeros(2))] for ids in ([1, 2, 3], [1, 2, 4])]
    short, long = (logits_of(network, collate(rows, Shape(n, 1))) for n in (3, LENGTH))
    chex.assert_shape(short, (2, 1, 3))
    np.testing.assert_allclose(short, long, atol=1e-5)
    assert np.abs(short[0] - short[1]).max() > 1e-3


def test_scanning_and_rematerialising_change_no_value_or_gradient():
    variants = ("fixed_random", "fixed_random", "dense")
    plain = EncoderDecoder(small(num_layers=3, attention=variants, position_bias="relative"), VOCAB)
    scanned = plain.clone(config=dataclasses.replace(plain.config, scan=True, remat=True))
    batch = batch_of(plain, [[pair] for pair in pairs_for(plain, [3, 4])])
    stacked = regroup_layers(variables_of(plain), like=variables_of(scanned))
    assert {"layers_0_to_1", "layer_2"} <= set(stacked["params"]["encoder"])

    def differentiate(network, variables):
        return jax.jit(jax.value_and_grad(lambda v: (network.apply(v, batch) ** 2).mean()))(
            variables
        )

    loss, gradients = differentiate(scanned, stacked)
    expected = differentiate(plain, variables_of(plain))
    chex.assert_trees_all_close((loss, unstack_layers(gradients)), expected, atol=1e-4)


def test_a_scanned_program_does_not_grow_with_depth():
    def lines(depth, scan):
        network = Decoder(small(num_layers=depth, scan=scan), VOCAB)
        traced = jax.jit(network.apply).lower(variables_of(network), batch_of(network, [[]]))
        return traced.as_text().count("\n")

    assert lines(2, scan=True) == lines(24, scan=True)
    assert lines(2, scan=False) < lines(3, scan=False)


def test_bfloat16_computes_near_float32_from_float32_weights():
    exact = WRITERS["encoder_decoder"]
    half = exact.clone(config=dataclasses.replace(exact.config, dtype="bfloat16"))
    batch = batch_of(exact, [[pair] for pair in pairs_for(exact, [3, 5, 2])])
    shapes = jax.eval_shape(half.init, jax.random.key(0), batch)
    assert {leaf.dtype for leaf in jax.tree.leaves(shapes)} == {np.dtype("float32")}
    logits = logits_of(half, batch)
    assert logits.dtype == np.float32
    assert 1e-4 < np.abs(logits - logits_of(exact, batch)).max() < 0.1


def test_dropout_needs_an_rng_and_keeps_the_mean():
    from synth_flax.layers.block import dropout

    class Module:
        def __init__(self, key):
            self.has_rng, self.make_rng = lambda _: key is not None, lambda _: key

    ones = np.ones((100, 201), "float32")
    assert dropout(Module(None), 0.3, ones) is ones
    dropped = np.asarray(dropout(Module(jax.random.key(0)), 0.3, ones))
    assert (dropped == 0).mean() == pytest.approx(0.3, abs=0.01)
    assert dropped.mean() == pytest.approx(1, abs=0.02)


def test_flops_of_a_random_decoder_worked_by_hand():
    network = Decoder(small(attention=("random",), num_layers=1), VOCAB)
    value_and_output, feed_forward, vocabulary = 2 * 8 * 8, 2 * 8 * 32, 8 * VOCAB
    mixing = 78 * 8  # Twelve tokens make 78 causal pairs.
    forward = 5 * (LENGTH * (value_and_output + feed_forward + vocabulary) + mixing)
    assert training_flops(network, 5, 0, LENGTH) == 6 * forward


@pytest.mark.parametrize("variant", ["dot_product", "dense"])
def test_flops_are_near_the_compilers_count(variant):
    config = ModelConfig(width=256, num_layers=1, attention=(variant,), max_length=LENGTH)
    network = EncoderDecoder(config, 1000)
    batch = batch_of(network, [[]] * 16)
    variables = jax.eval_shape(network.init, jax.random.key(0), batch)
    step = jax.jit(jax.value_and_grad(lambda v, batch: (network.apply(v, batch) ** 2).sum()))
    counted = step.lower(variables, batch).cost_analysis()["flops"]
    assert training_flops(network, 16, LENGTH, LENGTH) == pytest.approx(counted, rel=0.04)
