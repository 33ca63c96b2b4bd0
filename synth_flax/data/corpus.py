"""Tokenised examples on disk, read a few at a time.

A shard is one file: `2n + 1` offsets (where each example's source and decoder ids start, and the
end), and then the ids. Memory holds only a line about each shard.
"""

import bisect
import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
from etils import epath

from synth_flax import files
from synth_flax.data.encoding import NO_TOKENS, Encoded, Pair
from synth_flax.data.records import Skipped

OFFSET = np.dtype("<i8")


@dataclasses.dataclass(frozen=True)
class Shard:
    examples: int
    tokens: int
    truncated: int
    dtype: str
    digest: str

    @classmethod
    def write(cls, path: epath.Path, encoded: Encoded) -> "Shard":
        sides = [side for pair in encoded.pairs for side in (pair.source, pair.decoder)]
        offsets = np.cumsum([0, *map(len, sides)], dtype=OFFSET)
        ids = np.concatenate([NO_TOKENS, *sides])
        dtype = "<u2" if ids.max(initial=0) < 2**16 else "<u4"
        content = offsets.tobytes() + ids.astype(dtype).tobytes()
        files.write_whole(path, content)
        digest = hashlib.sha256(content).hexdigest()[:16]
        return cls(len(encoded.pairs), len(ids), encoded.truncated, dtype, digest)


class Corpus:
    """An index past the end wraps shared: `epoch * len(corpus) + i` is example i."""

    def __init__(self, shards: Sequence[tuple[epath.Path, Shard]], bad_rows: Skipped) -> None:
        self._shards = shards
        self.bad_rows, self.skipped = bad_rows, bad_rows.count
        self._first_examples = np.cumsum([0, *(shard.examples for _, shard in shards)])
        self._first_tokens = np.cumsum([0, *(shard.tokens for _, shard in shards)])
        self.num_tokens = int(self._first_tokens[-1])
        self.truncated = sum(shard.truncated for _, shard in shards)
        self.digest = hashlib.sha256("".join(s.digest for _, s in shards).encode()).hexdigest()

    def __len__(self) -> int:
        return int(self._first_examples[-1])

    def lengths(self, draws: np.ndarray) -> np.ndarray:
        lengths = np.zeros((len(draws), 2), int)
        for slot, shard, index in self._locate(draws):
            start, middle, stop = shard.offsets(index)
            lengths[slot] = middle - start, stop - middle - 1
        return lengths

    def read(self, draws: np.ndarray) -> list[Pair]:
        pairs = {}
        for slot, shard, index in self._locate(draws):
            start, middle, stop = shard.offsets(index)
            pairs[slot] = Pair(*np.split(shard.ids(start, stop), [middle - start]))
        return [pairs[slot] for slot in range(len(draws))]

    def read_stream(self, stretches: Sequence[tuple[int, int]]) -> list[np.ndarray]:
        """Stretches `[start, stop)` of all the ids, laid end to end. Each shard is opened once."""
        firsts = self._first_tokens.tolist()

        @functools.cache
        def shard(number: int) -> _OpenShard:
            return stack.enter_context(_OpenShard(*self._shards[number]))

        def read(start: int, stop: int) -> np.ndarray:
            pieces = [NO_TOKENS]
            while start < stop:
                number = bisect.bisect_right(firsts, start) - 1
                first, end = firsts[number], min(stop, firsts[number + 1])
                pieces.append(shard(number).ids(start - first, end - first))
                start = end
            return np.concatenate(pieces)

        with contextlib.ExitStack() as stack:
            return [read(*stretch) for stretch in stretches]

    def _locate(self, draws: np.ndarray) -> Iterator[tuple[int, "_OpenShard", int]]:
        """Visits the draws shard by shard, so that each is opened once."""
        indices = draws % len(self)
        numbers = np.searchsorted(self._first_examples, indices, side="right") - 1
        for number in np.unique(numbers):
            with _OpenShard(*self._shards[number]) as shard:
                for slot in np.flatnonzero(numbers == number):
                    yield int(slot), shard, int(indices[slot] - self._first_examples[number])


class _OpenShard:
    def __init__(self, path: epath.Path, shard: Shard) -> None:
        self._file = path.open("rb")
        self._dtype = np.dtype(shard.dtype)
        self._ids_start = (2 * shard.examples + 1) * OFFSET.itemsize

    def __enter__(self) -> "_OpenShard":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def offsets(self, index: int) -> np.ndarray:
        return self._read(2 * index * OFFSET.itemsize, 3, OFFSET)

    def ids(self, start: int, stop: int) -> np.ndarray:
        position = self._ids_start + start * self._dtype.itemsize
        return self._read(position, stop - start, self._dtype).astype(np.int32)

    def _read(self, position: int, count: int, dtype: np.dtype) -> np.ndarray:
        self._file.seek(int(position))
        return np.frombuffer(self._file.read(int(count) * dtype.itemsize), dtype, count)
