"""Tokenises a source once into the cache: in parallel, and resumably.

Every file appears whole and has the same bytes whoever writes it. So hosts need no coordination:
each takes the parts in a random order of its own, and skips what it finds done.
"""

import dataclasses
import hashlib
import itertools
import json
import os
import random
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from etils import epath
from tqdm import tqdm

from synth_flax import files
from synth_flax.data.corpus import Corpus, Shard
from synth_flax.data.encoding import Encoder, Text
from synth_flax.data.records import Part

CACHE_VERSION = 1
SHARD_CHARACTERS = 2**23
MAX_WORKERS = 16


def prepare_corpus(
    parts: Sequence[Part],
    read: Callable[[Part], Iterable[Text]],
    encoder: Encoder,
    recipe: str,
    cache: epath.Path,
) -> Corpus:
    """`recipe` must change whenever `read` would give other texts for the same part."""
    # The first texts stand for the code that made them, which may be a user's own task.
    sample = list(itertools.islice(read(parts[0]), 100))
    settings = _digest(CACHE_VERSION, encoder.identity, recipe, sample)
    folders = [cache / "tokens" / _digest(settings, part.identity) for part in parts]
    abandoned = threading.Event()
    progress = tqdm(desc="tokenising", unit=" tokens", unit_scale=True, delay=2, leave=False)

    def prepare_part(number: int) -> list[Shard]:
        folder, shards = folders[number], []
        if (folder / "shards.json").exists():
            return [Shard(**line) for line in json.loads((folder / "shards.json").read_text())]
        folder.mkdir(parents=True, exist_ok=True)
        for index, texts in enumerate(_chunks(read(parts[number]))):
            if abandoned.is_set():
                return []
            shards.append(_prepare_shard(folder, index, texts, encoder))
            progress.update(shards[-1].tokens)
        _write_json(folder / "shards.json", [dataclasses.asdict(shard) for shard in shards])
        return shards

    order = random.SystemRandom().sample(range(len(parts)), len(parts))
    with progress, ThreadPoolExecutor(min(MAX_WORKERS, os.cpu_count() or 1)) as pool:
        try:
            done = dict(zip(order, pool.map(prepare_part, order), strict=True))
        finally:
            abandoned.set()
    return Corpus(
        [
            (_shard_path(folder, index), shard)
            for number, folder in enumerate(folders)
            for index, shard in enumerate(done[number])
        ]
    )


def _prepare_shard(folder: epath.Path, index: int, texts: list[Text], encoder: Encoder) -> Shard:
    path = _shard_path(folder, index)
    receipt = path.with_suffix(".json")
    if receipt.exists():
        return Shard(**json.loads(receipt.read_text()))
    shard = Shard.write(path, encoder(texts))
    _write_json(receipt, dataclasses.asdict(shard))
    return shard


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


def _write_json(path: epath.Path, value: object) -> None:
    files.write_whole(path, json.dumps(value).encode())


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]
