"""What every source yields, and what a task tells a source about its files."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal


@dataclasses.dataclass(frozen=True)
class Record:
    """A row, a JSON line, a dialogue or a stretch of running text. `origin` is for messages."""

    fields: Mapping[str, Any]
    origin: str


@dataclasses.dataclass(frozen=True)
class Layout:
    """Attributes:
    required: the fields that every record must have.
    optional: fields that a record has only if its source does, such as a test set's label.
    aliases: other names that a field goes by in a benchmark's original files.
    headerless: the columns of a benchmark's file that has no header row.
    quoted: whether `"` quotes a field of a TSV file. In GLUE's it is text.
    text_files: how to read a file that is neither a table nor JSON lines.
    """

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    _: dataclasses.KW_ONLY
    aliases: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    headerless: tuple[str, ...] = ()
    quoted: bool = True
    text_files: Literal["running_text", "lines", "parlai"] = "lines"


@dataclasses.dataclass(frozen=True)
class Part:
    """A piece of a source that can be read apart from the others, in order.

    Attributes:
      identity: changes when the content may have; the token cache is keyed by it.
      read: yields the records from the start.
      running_text: whether the records are consecutive stretches of one text.
    """

    identity: str
    read: Callable[[], Iterator[Record]]
    running_text: bool = False
