"""Arranges examples into batches from their lengths alone, and then fills the arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from synth_flax.data.encoding import Pair, Shape

Rows = dict[str, np.ndarray]

LENGTH_MULTIPLE = 2
OPEN_ROWS = 16


class Plan(NamedTuple):
    """One batch: for each row, the numbers of its examples. Rows past the last are padding."""

    rows: list[list[int]]
    shape: Shape


def bucket_shapes(lengths: np.ndarray, count: int, limits: Shape) -> list[Shape]:
    """At most `count` growing shapes that suit these lengths, and then the limits."""
    ordered = np.maximum.accumulate(lengths[_by_length(lengths)], axis=0)
    # Lengths have a long tail, so more of the buckets go to the longest examples.
    shares = 1 - (1 - np.arange(1, count + 1) / count) ** 2
    longest = ordered[np.ceil(shares * len(ordered)).astype(int) - 1]
    rounded = np.minimum(-(-np.maximum(longest, 1) // LENGTH_MULTIPLE) * LENGTH_MULTIPLE, limits)
    return list(dict.fromkeys([*(Shape(*shape) for shape in rounded.tolist()), limits]))


def plan_buckets(lengths: np.ndarray, batch_size: int, shapes: Sequence[Shape]) -> list[Plan]:
    """Batches of like lengths, each in the smallest shape that holds it."""
    order, plans = _by_length(lengths), []
    for start in range(0, len(order), batch_size):
        members = order[start : start + batch_size]
        longest = lengths[members].max(0)
        shape = next(shape for shape in shapes if (longest <= shape).all())
        plans.append(Plan([[member] for member in members.tolist()], shape))
    return plans


def plan_packing(lengths: np.ndarray, batch_size: int, limits: Shape) -> list[Plan]:
    """Puts each example into the first of the latest rows that has room for it."""
    rows: list[list[int]] = []
    room: list[Shape] = []
    for number, (source, target) in enumerate(lengths.tolist()):
        for row in range(max(len(rows) - OPEN_ROWS, 0), len(rows)):
            if source <= room[row].source and target <= room[row].target:
                break
        else:
            row = len(rows)
            rows.append([])
            room.append(limits)
        rows[row].append(number)
        room[row] = Shape(room[row].source - source, room[row].target - target)
    # The rows are spread evenly, because even a nearly empty batch would make a whole update.
    count = -(-len(rows) // batch_size)
    return [Plan(rows[first::count], limits) for first in range(count)]


def own_rows(plan: Plan, rows: np.ndarray) -> list[list[int]]:
    return [plan.rows[row] if row < len(plan.rows) else [] for row in rows]


def collate(
    rows: Sequence[Sequence[Pair]], shape: Shape, packed: bool = False, weighted: bool = False
) -> Rows:
    """The `weights` are numbers if the batch is `weighted`, and otherwise booleans."""
    source, source_segments = np.zeros((2, len(rows), shape.source), np.int32)
    inputs, targets, segments = np.zeros((3, len(rows), shape.target), np.int32)
    weights = np.zeros(targets.shape, np.float32 if weighted else bool)
    for row, pairs in enumerate(rows):
        read = written = slice(0, 0)
        for segment, pair in enumerate(pairs, start=1):
            read = slice(read.stop, read.stop + len(pair.source))
            written = slice(written.stop, written.stop + len(pair.decoder) - 1)
            source[row, read], source_segments[row, read] = pair.source, segment
            inputs[row, written] = pair.decoder[:-1]
            targets[row, written] = pair.decoder[1:] if pair.targets is None else pair.targets
            segments[row, written] = segment
            weights[row, written] = True if pair.scored is None else pair.scored
    batch = {"inputs": inputs, "targets": targets, "weights": weights}
    if shape.source:
        batch |= {"source": source, "source_valid": source_segments > 0}
    if packed:
        batch["segments"] = segments
    if packed and shape.source:
        batch["source_segments"] = source_segments
    return batch


def _by_length(lengths: np.ndarray) -> np.ndarray:
    return np.argsort(lengths.max(1), kind="stable")
