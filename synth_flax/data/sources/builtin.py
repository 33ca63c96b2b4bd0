"""Text that comes with Python, so that the demo needs no download."""

import functools
import hashlib
import io
from collections.abc import Iterator

from synth_flax.data.records import Layout, Part, Record
from synth_flax.data.sources.decoding import origin, read_stretch
from synth_flax.errors import UserError, require_known

BUILTIN_PREFIX = "builtin:"


def open_builtin(source: str, layout: Layout) -> list[Part]:
    require_known("source", source, [f"{BUILTIN_PREFIX}python_manual"])
    if layout.text_files != "running_text":
        raise UserError(f"{source} is running text, which this task can't use")
    # The manual differs between versions of Python.
    digest = hashlib.sha256(_python_manual().encode()).hexdigest()
    read = functools.partial(_read_manual, source, layout.required[0])
    return [Part(f"{source} {digest}", read, running_text=True)]


def _read_manual(source: str, field: str) -> Iterator[Record]:
    text, line = io.StringIO(_python_manual()), 1
    while stretch := read_stretch(text):
        yield Record({field: stretch}, origin(source, line))
        line += stretch.count("\n")


def _python_manual() -> str:
    """Topics repeat one another, which would leak training text into the held-out end."""
    from pydoc_data.topics import topics

    paragraphs = (part.strip("\n") for topic in topics.values() for part in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(filter(str.strip, paragraphs))) + "\n"
