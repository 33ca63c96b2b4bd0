"""The endless stream of training batches, on Grain.

The seed fixes an order of examples. That order is cut into pools, and each pool is arranged
into batches from its lengths. Every host makes the same arrangement and reads only its own rows,
and a place in the stream is two numbers, so it starts anywhere at once.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import grain
import numpy as np

from synth_flax.data import batching
from synth_flax.data.batching import Plan, Rows
from synth_flax.data.encoding import Pair, Shape
from synth_flax.data.examples import READ_AT_ONCE, Examples

POOL_BATCHES = 64


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Which examples make up each global batch."""

    tasks: Sequence[Examples]
    weights: Sequence[float]
    limits: Shape
    batch_size: int
    seed: int
    buckets: int
    packing: bool
    weighted: bool = False

    def pool(self, number: int) -> tuple[np.ndarray, list[Plan]]:
        """A pool's examples as rows of (task, draw), and its batches, which index those rows."""
        picks = self._picks(number * self._pool_size, self._pool_size)
        lengths = self._lengths(picks)
        if self.packing:
            return picks, batching.plan_packing(lengths, self.batch_size, self.limits)
        # One bucket has nothing to sort by.
        plans = batching.plan_buckets(lengths * (self.buckets > 1), self.batch_size, self.shapes)
        if self.buckets == 1 or (lengths == lengths[0]).all():
            return picks, plans
        return picks, [plans[i] for i in self._shuffled(len(plans), self.seed + number)]

    @functools.cached_property
    def shapes(self) -> list[Shape]:
        if self.packing or self.buckets == 1:
            return [self.limits]
        return batching.bucket_shapes(self._first_lengths, self.buckets, self.limits)

    def read(self, picks: np.ndarray, plans: Sequence[Plan], rows: np.ndarray) -> list[Rows]:
        """Those rows of each batch. They are read together, which a bucket needs for its speed."""
        batches = [batching.own_rows(plan, rows) for plan in plans]
        wanted = np.array([member for batch in batches for row in batch for member in row], int)
        pairs: dict[int, Pair] = {}
        for task, examples in enumerate(self.tasks):
            own = wanted[picks[wanted, 0] == task]
            pairs.update(zip(own.tolist(), examples.read(picks[own, 1]), strict=True))
        collate = functools.partial(batching.collate, packed=self.packing, weighted=self.weighted)
        return [
            collate([[pairs[i] for i in row] for row in batch], plan.shape)
            for batch, plan in zip(batches, plans, strict=True)
        ]

    @functools.cached_property
    def _pool_size(self) -> int:
        if self.packing:
            fullness = self._first_lengths.mean(0) / np.maximum(self.limits, 1)
            return int(POOL_BATCHES * self.batch_size / fullness.max())
        # A pool is at most one epoch, or sorting would put an example's repeats in one batch.
        batches = sum(map(len, self.tasks)) // self.batch_size
        return self.batch_size * min(max(batches, 1), POOL_BATCHES)

    @functools.cached_property
    def _first_lengths(self) -> np.ndarray:
        return self._lengths(self._picks(0, POOL_BATCHES * self.batch_size))

    @functools.cached_property
    def _order(self) -> grain.MapDataset:
        def picks_of(task: int, size: int) -> grain.MapDataset:
            indices = self._shuffled(size, self.seed + task).repeat()
            return indices.map_with_index(lambda turn, index: (task, turn - turn % size + index))

        orders = [picks_of(task, len(examples)) for task, examples in enumerate(self.tasks)]
        return grain.MapDataset.mix(orders, self.weights) if len(orders) > 1 else orders[0]

    @staticmethod
    def _shuffled(size: int, seed: int) -> grain.MapDataset:
        return grain.MapDataset.range(size).shuffle(seed=seed)

    def _picks(self, start: int, count: int) -> np.ndarray:
        return np.array([self._order[turn] for turn in range(start, start + count)])

    def _lengths(self, picks: np.ndarray) -> np.ndarray:
        lengths = np.zeros_like(picks)
        for task, examples in enumerate(self.tasks):
            own = picks[:, 0] == task
            lengths[own] = examples.lengths(picks[own, 1])
        return lengths


class _Batches(grain.IterDataset):
    def __init__(self, schedule: Schedule, rows: np.ndarray) -> None:
        super().__init__()
        self._schedule, self._rows = schedule, rows

    def __iter__(self) -> grain.DatasetIterator:
        return _BatchIterator(self._schedule, self._rows)


class _BatchIterator(grain.DatasetIterator):
    def __init__(self, schedule: Schedule, rows: np.ndarray) -> None:
        super().__init__()
        self._schedule, self._rows = schedule, rows
        self._arrange = functools.lru_cache(maxsize=1)(schedule.pool)
        self._pool = self._batch = 0
        self._ahead: list[Rows] = []

    def __next__(self) -> Rows:
        picks, plans = self._arrange(self._pool)
        if self._batch >= len(plans):  # The data may have changed since the place was saved.
            self._pool, self._batch = self._pool + 1, 0
            return next(self)
        if not self._ahead:
            next_plans = plans[self._batch :][: max(READ_AT_ONCE // len(self._rows), 1)]
            self._ahead = self._schedule.read(picks, next_plans, self._rows)
        finished, self._batch = divmod(self._batch + 1, len(plans))
        self._pool += finished
        return self._ahead.pop(0)

    def get_state(self) -> dict[str, Any]:
        # Checkpoints know a pool by the name "window".
        return {"window": self._pool, "batch": self._batch}

    def set_state(self, state: dict[str, Any]) -> None:
        self._pool, self._batch, self._ahead = state["window"], state["batch"], []


def load_batches(
    schedule: Schedule, rows: np.ndarray, place: dict[str, int] | None, put: Callable[[Rows], Any]
) -> grain.DatasetIterator:
    """Yields `put(rows of a batch)` from `place` on.

    Another thread reads the rows. `put` needs none, as the host runs some steps ahead.
    """
    prefetch = grain.experimental.ThreadPrefetchIterDataset
    # A whole pool waits on the host, so training goes on while the next is arranged.
    on_host = prefetch(_Batches(schedule, rows), prefetch_buffer_size=POOL_BATCHES)
    batches = on_host.map(put).__iter__()
    if place is not None:
        batches.set_state(place)
    return batches
