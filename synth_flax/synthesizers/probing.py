"""Checks what a variant returns, and finds out by experiment how that depends on its input.

The fast paths assume that a token's features come from that token alone. A user's variant may
instead mix tokens, as a convolution does. It then decodes on a slower path, and is refused where
it would leak.
"""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from synth_flax.attention.explicit import spell_out
from synth_flax.attention.logits import Features, Logits, by_position
from synth_flax.attention.mask import Mask
from synth_flax.errors import UserError
from synth_flax.synthesizers.base import Synthesizer

LONGEST_PROBE = 256
TOLERANCE = 1e-3


class Traits(NamedTuple):
    """Each says that an example's logits stay the same under one change.

    Attributes:
      separate: when other examples join its batch.
      causal: for each query and the keys up to it, when later tokens follow.
      paddable: when zeros follow it.
      packable: when it lies between other examples in a packed row.
      tokenwise: when each token's features are made from that token alone, as in decoding.
    """

    separate: bool
    causal: bool
    paddable: bool
    packable: bool
    tokenwise: bool

    def require_fit(self, name: str, mask: Mask) -> None:
        if not self.separate:
            fault = "mixes the examples of a batch: one's logits depend on the others"
        elif mask.causal and not self.causal:
            fault = "breaks causality: a query's logits depend on later tokens, or on their number"
        elif mask.starts is not None and not self.packable:
            fault = (
                "does not allow packing: an example's logits depend on its neighbours, or on "
                "its place in the row. Give no segment_ids, or set data.packing=false"
            )
        elif mask.valid is not None and not (mask.causal or self.paddable):
            fault = "does not allow padding: an example's logits depend on how much follows it"
        else:
            return
        raise UserError(f"the variant '{name}' {fault}")


def normalised(variant: Synthesizer, x_BxLxW: jax.Array) -> Logits:
    """Calls the variant, and gives its arrays every head and the types that the kernels take."""
    logits, spec = variant(x_BxLxW), variant.spec
    (batch, length, _), heads = x_BxLxW.shape, spec.num_heads
    if isinstance(logits, jax.Array | np.ndarray):
        logits = Logits(table=jnp.asarray(logits))
    if not isinstance(logits, Logits) or not jax.tree.leaves(logits):
        raise UserError(f"{type(variant).__name__} must return Logits or an array, not {logits!r}")
    if logits.table is not None and logits.table.ndim == 4:
        logits = dataclasses.replace(logits, table=None, whole=logits.table)

    def fitted(name: str, array: jax.Array, form: str, shape: tuple[int, ...]) -> jax.Array:
        try:
            return array if array.shape == shape else jnp.broadcast_to(array, shape)
        except ValueError:
            raise UserError(
                f"{type(variant).__name__}'s {name} must be [{form}], here {shape}, "
                f"and not {array.shape}"
            ) from None

    def side(name: str, array: jax.Array) -> jax.Array:
        array, size = jnp.asarray(array, spec.dtype), array.shape[-1]
        if array.ndim < 4:
            positions = max(array.shape[-2] if array.ndim > 1 else 0, length)
            return fitted(name, array, "heads, max_length, features", (heads, positions, size))
        own_heads = spec.groups if name == "key" and array.shape[1] == spec.groups else heads
        form = "batch, heads, length, features"
        return fitted(name, array, form, (batch, own_heads, length, size))

    table, offsets, whole = jax.tree.map(
        lambda array: jnp.asarray(array, jnp.float32), (logits.table, logits.offsets, logits.whole)
    )
    if table is not None:
        size = max(table.shape[-1], length)
        table = fitted("table", table, "heads, max_length, max_length", (heads, size, size))
    if offsets is not None:
        size = max(offsets.shape[-1] | 1, 2 * length - 1)
        offsets = fitted("offsets", offsets, "heads, 2 * max_length - 1", (heads, size))
    if whole is not None:
        shape = (batch, heads, length, length)
        whole = fitted("whole logits", whole, "batch, heads, length, length", shape)
    # One `Features` may stand for a term, and one term for all of them.
    terms = (logits.terms,) if isinstance(logits.terms, Features) else logits.terms
    terms = tuple((term,) if isinstance(term, Features) else tuple(term) for term in terms)
    logits = Logits(table, offsets, terms, whole, logits.local)
    return logits.map_features(lambda f: Features(side("query", f.query), side("key", f.key)))


@functools.cache
def traits(variant: Synthesizer) -> Traits:
    """Runs the variant once, on random weights and tokens."""
    # Another thread is outside whatever trace, mesh and module the caller is in.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_probe, variant).result()


def _probe(variant: Synthesizer) -> Traits:
    variant = variant.clone(spec=dataclasses.replace(variant.spec, dtype=jnp.float32))
    length = min(variant.spec.length_limit or LONGEST_PROBE, LONGEST_PROBE)
    start, size = length // 4, -(-length // 2)

    def describe(variables: Any, x: jax.Array) -> Any:
        return variant.apply(variables, x, method=normalised)

    def compare(key: jax.Array) -> Traits:
        x = jax.random.normal(key, (2, length, variant.spec.width))
        variables = jax.tree.map(functools.partial(_disturbed, key), variant.init(key, x))

        def spelled(x: jax.Array, segments: Any = None) -> jax.Array:
            mask, count = Mask.create(False, None, segments), x.shape[1]
            logits = spell_out(describe(variables, x), mask, count)
            return jnp.broadcast_to(logits, (len(x), logits.shape[1], count, count))

        example, index = x[:, :size], jnp.arange(length)
        alone, head = spelled(example), (..., slice(size), slice(size))
        middle = (..., slice(start, start + size), slice(start, start + size))
        segments = jnp.tile(1 + (index >= start) + (index >= start + size), (2, 1))
        seen = jnp.tri(size, dtype=bool) | (not variant.spec.causal)

        def same(logits: jax.Array, pairs: Any = seen) -> Any:
            return _agree(jnp.where(pairs, logits, 0), jnp.where(pairs, alone[: len(logits)], 0))

        one_by_one = describe(variables, x.reshape(-1, 1, x.shape[2]))
        return Traits(
            separate=same(spelled(example[:1])),
            causal=same(spelled(x)[head], jnp.tri(size, dtype=bool)),
            paddable=same(spelled(x.at[:, size:].set(0))[head]),
            packable=same(spelled(jnp.roll(x, start, axis=1), segments)[middle]),
            tokenwise=_is_tokenwise(describe(variables, x), one_by_one),
        )

    with jax.default_matmul_precision("highest"):
        return Traits(*map(bool, jax.jit(compare)(jax.random.key(0))))


def _disturbed(key: jax.Array, weight: jax.Array) -> jax.Array:
    """Weights that start at zero would hide what they are going to learn."""
    if not jnp.issubdtype(weight.dtype, jnp.floating):
        return weight
    return weight + (0.1 * jax.random.normal(key, weight.shape)).astype(weight.dtype)


def _is_tokenwise(together: Logits, one_by_one: Logits) -> Any:
    forms = {jax.tree.structure(logits) for logits in (together, one_by_one)}
    if together.whole is not None or len(forms) > 1:
        return False
    agree: Any = True
    for array, single in zip(*map(jax.tree.leaves, (together, one_by_one)), strict=True):
        if array.ndim == 4 and not by_position(single) and len(single) > 1:
            array = array.swapaxes(1, 2).reshape(single.shape)
        agree &= array.shape == single.shape and _agree(array, single)
    return agree


def _agree(first: jax.Array, second: jax.Array) -> jax.Array:
    """Infinite logits, as in a variant's own mask, agree if they are equal."""
    size = abs(jnp.where(abs(second) < 1e4, second, 0)).max()
    return jnp.isclose(first, second, rtol=TOLERANCE, atol=TOLERANCE * size).all()
