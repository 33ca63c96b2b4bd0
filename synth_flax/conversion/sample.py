"""The examples that a conversion fits its layers on, and learns its gates on."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from synth_flax.data.batching import collate
from synth_flax.data.encoding import NO_TOKENS, Pair, Shape
from synth_flax.data.examples import Examples
from synth_flax.models.networks import Batch
from synth_flax.parallel.mesh import batch_shards, global_batch, local_rows

LEAST_EXAMPLES = 4
# The tokens that one device takes at once. They are few, as fitting builds full attention matrices.
DEVICE_TOKENS = 512
# The most targets of a row that are compared, as each has a probability for every token.
MOST_COMPARED = 512
# One token in this many is also put first, in a row of its own.
OPENING_STRIDE = 8


def draw_examples(tasks: Sequence[Examples], seed: Sequence[int]) -> Iterator[Pair]:
    """Yields random examples for ever, from each task in turn."""
    rng = np.random.default_rng(seed)
    for examples in itertools.cycle(tasks):
        yield from examples.read(rng.integers(len(examples), size=1))


def take_tokens(
    examples: Iterator[Pair],
    tokens: int,
    least: int = LEAST_EXAMPLES,
    size: Callable[[Shape], int] = sum,
) -> list[Pair]:
    pairs: list[Pair] = []
    while tokens > 0 or len(pairs) < least:
        pairs.append(next(examples))
        tokens -= size(pairs[-1].shape)
    return pairs


def openings_of(pairs: Sequence[Pair], mesh: Mesh) -> list[Batch]:
    """Batches of one-token rows, which show a language model many first tokens at little cost."""
    rows = [
        Pair(NO_TOKENS, pair.decoder[start : start + 2])
        for pair in pairs
        for start in range(0, pair.shape.target, OPENING_STRIDE)
    ]
    return batches_of(rows, mesh, DEVICE_TOKENS // OPENING_STRIDE)


def batches_of(pairs: Sequence[Pair], mesh: Mesh, tokens: int = DEVICE_TOKENS) -> list[Batch]:
    """The batches are sharded by rows. They all have one shape, so each program compiles once.

    Models are compared at `places`, which are spread evenly over each row's scored targets.
    `compared` has the weights of those targets.
    """
    shape, shards = Shape(*np.max([p.shape for p in pairs], axis=0).tolist()), batch_shards(mesh)
    size = shards * min(max(tokens // max(shape), 1), -(-len(pairs) // shards))
    rows = [[pair] for pair in pairs] + [[]] * (-len(pairs) % size)
    most = min(max(_scored(pair) for pair in pairs), MOST_COMPARED)

    def batch(start: int) -> dict[str, jax.Array]:
        own = collate([rows[start + row] for row in local_rows(mesh, size)], shape, weighted=True)
        places = np.zeros((len(own["weights"]), most), np.int32)
        compared = np.zeros(places.shape, np.float32)
        for row, scored in enumerate(map(np.flatnonzero, own["weights"])):
            count = min(len(scored), most)
            places[row, :count] = scored[np.linspace(0, len(scored) - 1, count).astype(int)]
            compared[row, :count] = own["weights"][row, places[row, :count]]
        return global_batch(mesh, own | {"places": places, "compared": compared}, size)

    return [batch(start) for start in range(0, len(rows), size)]


def _scored(pair: Pair) -> int:
    return pair.shape.target if pair.scored is None else max(int(np.count_nonzero(pair.scored)), 1)
