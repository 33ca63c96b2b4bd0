"""What a network gives for one batch: logits, scores and pooled states. All are pure functions."""

import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from synth_flax import mesh_axes
from synth_flax.errors import UserError
from synth_flax.layers.config import ModelConfig, Side
from synth_flax.models.networks import Batch, Classifier, Network, Variables

Pooling = Literal["mean", "max", "first", "last", "none"]

# The positions whose logits one device holds at once. Fewer would not repay reading the matrix.
READOUT_TOKENS = 256


def batch_of_ids(network: Network, ids: Any, target_ids: Any = None, valid: Any = None) -> Batch:
    """A caller's arrays, checked, under the names that a network reads."""
    if (target_ids is None) == (len(network.sides) == 2):
        needs = "needs" if target_ids is None else "alone takes"
        raise UserError(f"an encoder-decoder {needs} target_ids, which its decoder reads")
    ids = _ids("ids", ids, network.config, network.sides[0])
    valid = jnp.ones(ids.shape, bool) if valid is None else jnp.asarray(valid, bool)
    if valid.shape != ids.shape:
        raise UserError(f"valid must have the shape of ids, {ids.shape}, not {valid.shape}")
    if "encoder" not in network.sides:
        # Padding is on the right, where causality already hides it.
        return {"inputs": ids}
    batch = {"source": ids, "source_valid": valid}
    if target_ids is not None:
        batch["inputs"] = _ids("target_ids", target_ids, network.config, "decoder")
        if len(batch["inputs"]) != len(ids):
            raise UserError(f"ids has {len(ids)} rows, and target_ids {len(batch['inputs'])}")
    return batch


def _ids(name: str, ids: Any, config: ModelConfig, side: Side) -> jax.Array:
    wanted = f"{name} must be a non-empty [batch, length] array of integers"
    try:
        array = jnp.asarray(ids)
    except (TypeError, ValueError) as error:
        raise UserError(f"{wanted}; encode texts, and pad the rows to one length") from error
    if array.ndim != 2 or not array.size or not jnp.issubdtype(array.dtype, jnp.integer):
        raise UserError(f"{wanted}, not {array.dtype}{list(array.shape)}")
    length, limit = array.shape[1], config.length(side)
    if length > limit and not config.is_length_free(side):
        raise UserError(f"the {side} was given {length} tokens, and takes {limit}")
    return array


def logits(
    network: Network, variables: Variables, batch: Batch, dropout_key: jax.Array | None = None
) -> jax.Array:
    """`[B, L, V]`, or a classifier's `[B, labels]`."""
    rngs = {} if dropout_key is None else {"dropout": dropout_key}
    # A caller's variables may be NumPy's arrays, which traced ids cannot index.
    variables = jax.tree.map(jnp.asarray, variables)
    result: Any = network.apply(variables, batch, rngs=rngs)
    return result[:, 0] if isinstance(network, Classifier) else result


class TokenScores(NamedTuple):
    """For each target: its log-probability, and whether it was the likeliest token."""

    log_probs: Any
    is_greedy: Any


def token_scores(network: Network, most: int, variables: Variables, batch: Batch) -> TokenScores:
    """`[B, L]` each, and meaningful only where `weights` is true.

    Only those positions are read out, at `most` so many of a row at a time, and never so many that
    the logits of a long text would all exist at once.
    """
    readout: Any = network.apply(variables, batch, method="readout")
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
            chosen_BxP - jax.nn.logsumexp(logits_BxPxV, -1), chosen_BxP == logits_BxPxV.max(-1)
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
    """By example: the summed loss in nats, over how many targets, and each label's probability.

    Only a classifier has labels.
    """

    losses: Any
    targets: Any
    probabilities: Any


def example_scores(network: Network, variables: Variables, batch: Batch) -> Scores:
    weights = batch["weights"]
    if isinstance(network, Classifier):
        of_labels = jax.nn.log_softmax(logits(network, variables, batch))
        log_probs = jnp.take_along_axis(of_labels, batch["targets"], axis=1)
    else:
        of_labels = jnp.zeros((len(weights), 0))
        log_probs = token_scores(network, READOUT_TOKENS, variables, batch).log_probs
    return Scores(-log_probs.sum(1, where=weights), weights.sum(1), jnp.exp(of_labels))


def pooled_states(
    network: Network, pooling: Pooling, variables: Variables, batch: Batch
) -> jax.Array:
    """The last layer's states, `[B, W]`, or `[B, L, W]` if not pooled. An encoder's comes first."""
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
