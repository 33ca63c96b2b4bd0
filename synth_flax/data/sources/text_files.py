"""Plain text: running, a record a line, or two files aligned by line."""

import itertools
from collections.abc import Iterator

from etils import epath

from synth_flax.data.config import DataConfig
from synth_flax.data.records import Layout, Record
from synth_flax.data.sources.decoding import numbered_lines, numbered_stretches, origin
from synth_flax.errors import UserError


def read_running_text(path: epath.Path, layout: Layout, data: DataConfig) -> Iterator[Record]:
    for number, stretch in numbered_stretches(path, data.encoding):
        yield Record({layout.required[0]: stretch}, origin(path, number))


def read_lines(path: epath.Path, layout: Layout, data: DataConfig) -> Iterator[Record]:
    for number, line in numbered_lines(path, data.encoding):
        if line.strip():
            yield Record({layout.required[0]: line.removesuffix("\n")}, origin(path, number))


def read_aligned(
    first: epath.Path, second: epath.Path, layout: Layout, data: DataConfig
) -> Iterator[Record]:
    """Skips a line only if it is blank in both files, which keeps them aligned."""
    fields = (layout.required + layout.optional)[:2]
    files = [numbered_lines(path, data.encoding) for path in (first, second)]
    for pair in itertools.zip_longest(*files, fillvalue=(0, "")):
        numbers, lines = zip(*pair, strict=True)
        if not any(line.strip() for line in lines):
            continue
        if not all(numbers):
            counts = [sum(1 for _ in numbered_lines(p, data.encoding)) for p in (first, second)]
            raise UserError(
                f"{first} has {counts[0]} lines but {second} has {counts[1]}; "
                "they must match line for line"
            )
        texts = (line.removesuffix("\n") for line in lines)
        yield Record(
            dict(zip(fields, texts, strict=True)), origin(f"{first} and {second}", numbers[0])
        )
