"""What a network gives for one batch: scores and pooled states. All are pure functions."""

import functools
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from synth_flax import mesh_axes
from synth_flax.attention.mask import Mask
from synth_flax.layers.layer_groups import unstack_layers
from synth_flax.layers.stack import Readout, States
from synth_flax.models.networks import Batch, Classifier, Decoder, Network, Variables
from synth_flax.models.shapes import unscanned

Pooling = Literal["mean", "max", "first", "last", "none"]

# One device holds the logits of this many positions at once. Each part reads the whole output
# matrix, so smaller parts would be slow.
READOUT_TOKENS = 256
# A model whose layers are all local reads a text that is longer than this in chunks of that size.
LONGEST_PASS, CHUNK = 4096, 128


class TokenScores(NamedTuple):
    """For each target: its log-probability, and whether it was the likeliest token."""

    log_probs: Any
    is_greedy: Any


def token_scores(network: Network, most: int, variables: Variables, batch: Batch) -> TokenScores:
    """`[B, L]` each, and meaningful only where `weights` is true."""
    if _reads_in_chunks(network, batch["inputs"].shape[1]):
        return _scores_by_chunk(unscanned(network), most, unstack_layers(variables), batch)
    return _read_out(network, most, network.apply(variables, batch, method="readout"), batch)


def _reads_in_chunks(network: Network, length: int) -> bool:
    config = network.config
    if network.sides != ("decoder",):
        return False
    if length <= max(LONGEST_PASS, max(config.windows("decoder")) + config.sinks):
        return False
    mixtures = config.mixtures("decoder")
    return all(mixture.local_part and mixture.is_tokenwise for mixture in mixtures)


def _scores_by_chunk(
    network: Network, most: int, variables: Variables, batch: Batch
) -> TokenScores:
    """Each chunk sees the earlier ones through the caches, so length costs time but no memory."""
    (rows, length), apply = batch["inputs"].shape, functools.partial(network.apply, variables)

    def extend(decoder: Decoder, tokens: jax.Array, states: States) -> tuple[Readout, States]:
        x, states = decoder.decoder(decoder.embedding(tokens), Mask(causal=True), None, states)
        return decoder.embedding.readout(x), states

    def score_chunk(states: States, chunk: Batch) -> tuple[States, TokenScores]:
        readout, states = apply(chunk["inputs"], states, method=extend)
        return states, _read_out(network, most, readout, chunk)

    def in_chunks(array_BxL: jax.Array) -> jax.Array:
        padded = jnp.pad(array_BxL, ((0, 0), (0, -length % CHUNK)))
        return padded.reshape(rows, -1, CHUNK).swapaxes(0, 1)

    prefill = functools.partial(apply, slots=length, method="prefill")
    _, shapes = jax.eval_shape(prefill, batch["inputs"][:, :1], batch["weights"][:, :1])
    empty = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    chunks = {name: in_chunks(batch[name]) for name in ("inputs", "targets", "weights")}
    _, scores = jax.lax.scan(score_chunk, empty, chunks)
    return jax.tree.map(lambda array: array.swapaxes(0, 1).reshape(rows, -1)[:, :length], scores)


def _read_out(network: Network, most: int, readout: Readout, batch: Batch) -> TokenScores:
    """Computes logits only where `weights` is true, for up to `most` positions of a row at a time.

    This way, the logits of a long text are never all in memory.
    """
    rows, length = batch["weights"].shape
    width = min(max(READOUT_TOKENS * _batch_shards(rows) // rows, 1), most, length)
    scored_first_BxL = jnp.argsort(~batch["weights"], axis=1)

    def add_part(number: jax.Array, scores: TokenScores) -> TokenScores:
        # The last slice may overlap the one before it, which only writes the same scores again.
        at_BxP = jax.lax.dynamic_slice_in_dim(scored_first_BxL, number * width, width, axis=1)
        x_BxPxW = jnp.take_along_axis(readout.x_BxLxW, at_BxP[..., None], axis=1)
        targets_BxP = jnp.take_along_axis(batch["targets"], at_BxP, axis=1)
        with network.config.matmul_precision():
            logits_BxPxV = readout._replace(x_BxLxW=x_BxPxW).logits()
        # A comparison, unlike a gather, is local where the vocabulary is sharded.
        is_target = targets_BxP[..., None] == jnp.arange(logits_BxPxV.shape[-1])
        chosen_BxP = logits_BxPxV.sum(-1, where=is_target)
        part = TokenScores(
            chosen_BxP - jax.nn.logsumexp(logits_BxPxV, -1), logits_BxPxV.argmax(-1) == targets_BxP
        )

        def put(whole: jax.Array, new: jax.Array) -> jax.Array:
            return jnp.put_along_axis(whole, at_BxP, new, axis=1, inplace=False)

        return jax.tree.map(put, scores, part)

    parts = -(-batch["weights"].sum(1).max() // width)
    empty = TokenScores(jnp.zeros((rows, length), jnp.float32), jnp.zeros((rows, length), bool))
    return jax.lax.fori_loop(0, parts, add_part, empty)


def _batch_shards(rows: int) -> int:
    shape = jax.sharding.get_abstract_mesh().shape
    return math.prod(shape[name] for name in mesh_axes.usable_axes(mesh_axes.BATCH, rows) or ())


class Scores(NamedTuple):
    """One entry for each example.

    Attributes:
      losses: the sum over its targets, in nats.
      targets, correct: how many targets it has, and how many of them were the likeliest choice.
      probabilities: of each label, which only a classifier has.
    """

    losses: Any
    targets: Any
    correct: Any
    probabilities: Any


def example_scores(network: Network, variables: Variables, batch: Batch) -> Scores:
    weights = batch["weights"]
    if isinstance(network, Classifier):
        of_labels = jax.nn.log_softmax(network.apply(variables, batch)[:, 0])
        log_probs = jnp.take_along_axis(of_labels, batch["targets"], axis=1)
        is_greedy = of_labels.argmax(1, keepdims=True) == batch["targets"]
    else:
        of_labels = jnp.zeros((len(weights), 0))
        readout = network.apply(variables, batch, method="readout")
        log_probs, is_greedy = _read_out(network, READOUT_TOKENS, readout, batch)
    losses, correct = -log_probs.sum(1, where=weights), (is_greedy & weights).sum(1)
    return Scores(losses, weights.sum(1), correct, jnp.exp(of_labels))


def pooled_states(
    network: Network, pooling: Pooling, variables: Variables, batch: Batch
) -> jax.Array:
    """The last states of the encoder, or else the decoder: `[B, W]`, or `[B, L, W]` unpooled."""
    if len(network.sides) == 2:
        memory: Any = network.apply(variables, batch, method="encode")
        states: Any = memory.encoded
    else:
        states = network.apply(variables, batch, method="hidden")
    x_BxLxW = states.astype(jnp.float32)
    real_BxLx1 = batch["source_valid" if "encoder" in network.sides else "weights"][..., None]
    match pooling:
        case "mean":
            return x_BxLxW.sum(1, where=real_BxLx1) / real_BxLx1.sum(1).clip(1)
        case "max":
            return x_BxLxW.max(1, where=real_BxLx1, initial=-jnp.inf)
        case "first":
            return x_BxLxW[:, 0]
        case "last":
            return jnp.take_along_axis(x_BxLxW, real_BxLx1.sum(1, keepdims=True) - 1, 1)[:, 0]
    return x_BxLxW
