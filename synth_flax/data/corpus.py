"""Tokenised examples on disk, read a few at a time.

A shard is one file: `2n + 1` offsets (where each example's source and decoder ids start, and the
end), and then the ids. Memory holds only a line about each shard.

In a bucket, the time goes on waiting for each request. So many are made at once, ranges that lie
near each other share one, and a small corpus, or else its offsets, is fetched once and kept.
"""

import bisect
import collections
import dataclasses
import errno
import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from synth_flax import files
from synth_flax.data.encoding import NO_TOKENS, Encoded, Pair
from synth_flax.data.records import Skipped
from synth_flax.errors import UserError

OFFSET = np.dtype("<i8")
MOST_BYTES_KEPT = 2**27
REQUESTS_AT_ONCE = 256
# A failed request is sent again this often, which takes about a minute.
RETRIES = 6
# Two ranges share a request if less than this lies between them, up to a longest request.
GAP_BYTES, REQUEST_BYTES = 2**16, 2**19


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

    @property
    def ids_start(self) -> int:
        return (2 * self.examples + 1) * OFFSET.itemsize

    def position(self, token: int) -> int:
        """Where in the file an id is."""
        return self.ids_start + token * np.dtype(self.dtype).itemsize


class _Range(NamedTuple):
    """Bytes of the shard with that number."""

    shard: int
    start: int
    stop: int


class Corpus:
    """An index past the end wraps around: `epoch * len(corpus) + i` is example i."""

    def __init__(self, shards: Sequence[tuple[epath.Path, Shard]], bad_rows: Skipped) -> None:
        self._shards = [shard for _, shard in shards]
        self._files = _ShardFiles(shards)
        self.bad_rows, self.skipped = bad_rows, bad_rows.count
        self._first_examples = np.cumsum([0, *(shard.examples for _, shard in shards)])
        self._first_tokens = [0, *itertools.accumulate(shard.tokens for _, shard in shards)]
        self.num_tokens = self._first_tokens[-1]
        self.truncated = sum(shard.truncated for _, shard in shards)
        self.digest = hashlib.sha256("".join(s.digest for _, s in shards).encode()).hexdigest()

    def __len__(self) -> int:
        return int(self._first_examples[-1])

    def lengths(self, draws: np.ndarray) -> np.ndarray:
        return np.diff(self._offsets(draws)[1], axis=1) - [0, 1]

    def read(self, draws: np.ndarray) -> list[Pair]:
        numbers, offsets = self._offsets(draws)
        starts, middles, stops = offsets.T.tolist()
        examples = self._ids(list(zip(numbers, starts, stops, strict=True)))
        return [
            Pair(ids[: middle - start], ids[middle - start :])
            for ids, start, middle in zip(examples, starts, middles, strict=True)
        ]

    def read_stream(self, stretches: Sequence[tuple[int, int]]) -> list[np.ndarray]:
        """Stretches `[start, stop)` of all the ids, laid end to end."""
        pieces = [self._by_shard(*stretch) for stretch in stretches]
        ids = iter(self._ids(list(itertools.chain(*pieces))))
        return [np.concatenate([NO_TOKENS, *itertools.islice(ids, len(own))]) for own in pieces]

    def _by_shard(self, start: int, stop: int) -> list[tuple[int, int, int]]:
        pieces = []
        while start < stop:
            number = bisect.bisect_right(self._first_tokens, start) - 1
            first, end = self._first_tokens[number], min(stop, self._first_tokens[number + 1])
            pieces.append((number, start - first, end - first))
            start = end
        return pieces

    def _offsets(self, draws: np.ndarray) -> tuple[list[int], np.ndarray]:
        """Each draw's shard, and where in it the source starts, the decoder starts, and ends."""
        indices = draws % len(self)
        numbers = np.searchsorted(self._first_examples, indices, side="right") - 1
        starts = 2 * OFFSET.itemsize * (indices - self._first_examples[numbers])
        ranges = np.stack([numbers, starts, starts + 3 * OFFSET.itemsize], axis=1).tolist()
        content = b"".join(self._files.read(list(map(_Range._make, ranges))))
        return numbers.tolist(), np.frombuffer(content, OFFSET).reshape(-1, 3)

    def _ids(self, pieces: Sequence[tuple[int, int, int]]) -> list[np.ndarray]:
        """A piece is a shard's number, and a start and a stop among that shard's ids."""
        ranges = [_Range(n, *map(self._shards[n].position, bounds)) for n, *bounds in pieces]
        return [
            np.frombuffer(content, self._shards[each.shard].dtype).astype(np.int32)
            for each, content in zip(ranges, self._files.read(ranges), strict=True)
        ]


class _ShardFiles:
    """Reads many ranges of the shards in one go, from a disk or from a bucket."""

    def __init__(self, shards: Sequence[tuple[epath.Path, Shard]]) -> None:
        self._paths = [path for path, _ in shards]
        self._is_remote = bool(shards) and files.is_remote(self._paths[0])
        whole = [shard.position(shard.tokens) for _, shard in shards]
        offsets = [shard.ids_start for _, shard in shards]
        # How much of each file's start is kept, once any of that has been needed.
        choices = (whole, offsets, [0] * len(shards))
        self._head_sizes = next(sizes for sizes in choices if sum(sizes) <= MOST_BYTES_KEPT)
        self._heads: dict[int, bytes] = {}

    def read(self, ranges: Sequence[_Range]) -> list[bytes]:
        found = self._from_bucket(ranges) if self._is_remote else self._from_disk(ranges)
        for each, content in found.items():
            if len(content) != each.stop - each.start:
                raise self._damaged(each.shard)
        return [found[each] for each in ranges]

    def _from_disk(self, ranges: Sequence[_Range]) -> dict[_Range, bytes]:
        by_shard, found = collections.defaultdict(list), {}
        for each in ranges:
            by_shard[each.shard].append(each)
        for number, own in by_shard.items():
            with open(self._paths[number], "rb", buffering=0) as file:
                for each in own:
                    file.seek(each.start)
                    found[each] = file.read(each.stop - each.start)
        return found

    def _from_bucket(self, ranges: Sequence[_Range]) -> dict[_Range, bytes]:
        in_heads = {each for each in ranges if each.stop <= self._head_sizes[each.shard]}
        absent = {each.shard for each in in_heads}.difference(self._heads)
        heads = [_Range(number, 0, self._head_sizes[number]) for number in absent]
        self._heads.update((head.shard, content) for head, content in self._fetch(heads))
        found = {each: self._heads[each.shard][each.start : each.stop] for each in in_heads}
        groups = _neighbours(set(ranges) - in_heads)
        spans = [group[0]._replace(stop=max(each.stop for each in group)) for group in groups]
        for group, ((_, first, _), content) in zip(groups, self._fetch(spans), strict=True):
            found |= {each: content[each.start - first : each.stop - first] for each in group}
        return found

    def _fetch(self, ranges: Sequence[_Range]) -> Iterator[tuple[_Range, bytes]]:
        """Makes a request for each range, and holds only the answers of those under way."""
        requests = ((each, self._request(each)) for each in ranges)
        under_way = collections.deque(itertools.islice(requests, REQUESTS_AT_ONCE))
        while under_way:
            each, request = under_way.popleft()
            try:
                content = request.result().value
            except ValueError as error:  # TensorStore has no other kind.
                if str(error).startswith("OUT_OF_RANGE"):
                    raise self._damaged(each.shard) from error
                cause = f"a request to the bucket failed: {str(error).partition(' [')[0]}"
                raise ConnectionError(errno.EIO, cause, str(self._paths[each.shard])) from error
            under_way.extend(itertools.islice(requests, 1))
            yield each, content

    def _request(self, each: _Range) -> Any:
        bucket, _, name = str(self._paths[each.shard]).removeprefix("gs://").partition("/")
        return _open_bucket(bucket, RETRIES).read(name, byte_range=slice(each.start, each.stop))

    def _damaged(self, number: int) -> UserError:
        path = self._paths[number]
        return UserError(f"{path} is cut short or gone; delete {path.parent} to tokenise it again")


@functools.cache
def _open_bucket(name: str, retries: int) -> Any:
    """TensorStore makes a request in a fraction of gcsfs's time, and outside Python's lock."""
    import tensorstore

    context = {
        "gcs_request_concurrency": {"limit": REQUESTS_AT_ONCE},
        "gcs_request_retries": {"max_retries": retries},
    }
    return tensorstore.KvStore.open({"driver": "gcs", "bucket": name, "context": context}).result()


def _neighbours(ranges: set[_Range]) -> list[list[_Range]]:
    """The ranges, in groups that are each worth one request."""
    groups: list[list[_Range]] = []
    for each in sorted(ranges):
        if (
            groups
            and each.shard == groups[-1][0].shard
            and each.start - groups[-1][-1].stop < GAP_BYTES
            and each.stop - groups[-1][0].start <= REQUEST_BYTES
        ):
            groups[-1].append(each)
        else:
            groups.append([each])
    return groups
