"""Tokenises a source once into the cache: in parallel, and resumably.

Every file appears whole and has the same bytes whoever writes it. So hosts need no coordination:
each takes the parts in a random order of its own, and skips what it finds done.
"""

import dataclasses
import functools
import hashlib
import itertools
import json
import os
import random
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

from etils import epath

from synth_flax import files
from synth_flax.data.corpus import Corpus, Shard
from synth_flax.data.encoding import Encoder, Text
from synth_flax.data.records import Part, Skipped
from synth_flax.errors import UserError
from synth_flax.progress import progress_bar

Read = Callable[[Part], Iterable[Text | UserError]]
CACHE_VERSION = 1
SHARD_CHARACTERS = 2**23
MAX_WORKERS = 16


def key(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:32]


def cached_json(path: epath.Path, compute: Callable[[], Any]) -> Any:
    """The JSON value in a file, which is computed and saved first if need be."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        pass
    save(path, value := compute())
    return value


def save(path: epath.Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_whole(path, json.dumps(value).encode())


def prepare_corpus(
    parts: Sequence[Part], read: Read, encoder: Encoder, recipe: str, cache: epath.Path
) -> Corpus:
    """`recipe` must change whenever `read` would give other texts for the same part."""
    folders = [cache / "tokens" / name for name in _keys(parts, read, encoder.identity, recipe)]
    abandoned = threading.Event()
    progress = progress_bar(
        desc="tokenising", unit=" tokens", unit_scale=True, delay=2, leave=False
    )

    def tokenise(part: Part, folder: epath.Path) -> list[dict]:
        shards, skipped = [], Skipped()
        folder.mkdir(parents=True, exist_ok=True)
        for index, texts in enumerate(_chunks(skipped.good(read(part)))):
            if abandoned.is_set():
                raise CancelledError
            shards.append(_prepare_shard(_shard_path(folder, index), texts, encoder))
            progress.update(shards[-1]["tokens"])
        if skipped.count:
            save(folder / "skipped.json", dataclasses.asdict(skipped))
        return shards

    def prepare_part(number: int) -> tuple[list[tuple[epath.Path, Shard]], Skipped]:
        folder = folders[number]
        lines = cached_json(folder / "shards.json", lambda: tokenise(parts[number], folder))
        shards = [(_shard_path(folder, index), Shard(**line)) for index, line in enumerate(lines)]
        note = folder / "skipped.json"
        return shards, Skipped(**json.loads(note.read_text())) if note.exists() else Skipped()

    order = random.SystemRandom().sample(range(len(parts)), len(parts))
    with progress, ThreadPoolExecutor(min(MAX_WORKERS, os.cpu_count() or 1)) as pool:
        try:
            done = dict(zip(order, pool.map(prepare_part, order), strict=True))
        finally:
            abandoned.set()
    shards, skipped = zip(*(done[number] for number in range(len(parts))), strict=True)
    return Corpus(list(itertools.chain(*shards)), sum(skipped, Skipped()))


def distinct_targets(
    parts: Sequence[Part], read: Read, recipe: str, cache: epath.Path
) -> tuple[set[str], Skipped]:
    """Takes a pass over every part, and so is cached as the tokens are."""

    def collect(part: Part) -> tuple[list[str], dict]:
        skipped = Skipped()
        targets = {target for _, target in skipped.good(read(part)) if target is not None}
        return sorted(targets), dataclasses.asdict(skipped)

    found, skipped = set(), Skipped()
    for part, name in zip(parts, _keys(parts, read, recipe), strict=True):
        path = cache / "labels" / f"{name}.json"
        targets, bad_rows = cached_json(path, functools.partial(collect, part))
        found.update(targets)
        skipped += Skipped(**bad_rows)
    return found, skipped


def _keys(parts: Sequence[Part], read: Read, *settings: str) -> list[str]:
    # The first texts stand for the code that made them, which may be a user's own task.
    shared = key(CACHE_VERSION, *settings, list(itertools.islice(read(parts[0]), 100)))
    return [key(shared, part.identity) for part in parts]


def _prepare_shard(path: epath.Path, texts: list[Text], encoder: Encoder) -> dict:
    receipt = path.with_suffix(".json")
    return cached_json(receipt, lambda: dataclasses.asdict(Shard.write(path, encoder(texts))))


def _chunks(texts: Iterable[Text]) -> Iterator[list[Text]]:
    chunk, size = [], 0
    for source, target in texts:
        chunk.append((source, target))
        size += len(source) + len(target or "") + 1
        if size >= SHARD_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _shard_path(folder: epath.Path, index: int) -> epath.Path:
    return folder / f"{index:06}.tokens"
