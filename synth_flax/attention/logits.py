"""How a synthesizer describes its logits without computing them."""

import jax
from flax import struct


@struct.dataclass
class Features:
    """Logits `query[i] · key[j]`.

    Each side is made from the tokens, `[B, H, L, F]`, or belongs to the positions, `[H, N, F]`.
    """

    query: jax.Array
    key: jax.Array


def by_position(side: jax.Array) -> bool:
    return side.ndim == 3


@struct.dataclass
class Logits:
    """The sum of any of three forms.

    Attributes:
      table: `[H, N, N]`, by the positions of query and key.
      offsets: `[H, 2N - 1]`, by key position minus query position, from `1 - N`.
      terms: each is the elementwise product of its factors; most have a single factor.
    """

    table: jax.Array | None = None
    offsets: jax.Array | None = None
    terms: tuple[tuple[Features, ...], ...] = ()

    @property
    def ignores_input(self) -> bool:
        return all(by_position(side) for side in jax.tree.leaves(self.terms))

    @property
    def token_keys(self) -> tuple[jax.Array, ...]:
        """The keys made from tokens: all that decoding must remember besides the values."""
        keys = (factor.key for term in self.terms for factor in term)
        return tuple(key for key in keys if not by_position(key))

    def with_token_keys(self, keys: tuple[jax.Array, ...]) -> "Logits":
        remaining = iter(keys)

        def swap(factor: Features) -> Features:
            return factor if by_position(factor.key) else Features(factor.query, next(remaining))

        terms = tuple(tuple(swap(factor) for factor in term) for term in self.terms)
        return Logits(self.table, self.offsets, terms)

    def scaled(self, weight: jax.Array) -> "Logits":
        def scale(array: jax.Array) -> jax.Array:
            return (array * weight).astype(array.dtype)

        table, offsets = jax.tree.map(scale, (self.table, self.offsets))
        terms = tuple(
            (Features(scale(first.query), first.key), *rest) for first, *rest in self.terms
        )
        return Logits(table, offsets, terms)

    def __add__(self, other: "Logits") -> "Logits":
        return Logits(
            add_optional(self.table, other.table),
            add_optional(self.offsets, other.offsets),
            self.terms + other.terms,
        )


def add_optional(first: jax.Array | None, second: jax.Array | None) -> jax.Array | None:
    if first is None or second is None:
        return second if first is None else first
    return first + second
