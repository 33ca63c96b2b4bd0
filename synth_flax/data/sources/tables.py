"""CSV and TSV files, as people and spreadsheets save them."""

import contextlib
import csv
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from synth_flax.data.config import DataConfig
from synth_flax.data.records import Layout, Record
from synth_flax.data.sources.columns import find_columns, match_columns
from synth_flax.data.sources.decoding import (
    MAX_RECORD_CHARACTERS,
    extension,
    numbered_lines,
    origin,
)
from synth_flax.errors import UserError

# The extension's own delimiter comes first, and wins a tie.
DELIMITERS = {".csv": ",;\t", ".tsv": "\t,;"}
HEADER_SEARCH_LINES = 20


@dataclasses.dataclass(frozen=True)
class _Header:
    """`line` is 0 if the names are not in the file."""

    names: Sequence[str]
    delimiter: str
    line: int

    @property
    def padded(self) -> bool:
        """Whether the file was typed with a space after each delimiter."""
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])


def read_table(path: epath.Path, layout: Layout, data: DataConfig) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    if data.quoted is not None:
        layout = dataclasses.replace(layout, quoted=data.quoted)
    header = _find_header(path, layout, data)
    if header is None:
        return
    positions = match_columns(
        header.names,
        layout,
        origin(path, header.line) if header.line else f"{path} with data.columns",
        advice="; name those of a file without a header in data.columns" if header.line else "",
    )
    width = len(header.names)
    for line, cells in _rows(path, header, layout, data):
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise UserError(
                f"{origin(path, line)}: the row has {len(cells)} fields, but the table has "
                f"{width} columns separated by {header.delimiter!r}"
            )
        if header.delimiter == "\t" and data.quoted is None and _looks_like_rows(cells, width):
            raise UserError(
                f"{origin(path, line)}: a quoted field holds tabs and line ends, so a stray quote "
                "may have joined several rows; set data.quoted to true or false"
            )
        yield Record({field: cells[i] for field, i in positions.items()}, origin(path, line))


def _looks_like_rows(cells: list[str], width: int) -> bool:
    """Whether a row's lines would each be a whole row, if its quotes were text."""
    lines = "\t".join(cells).split("\n")
    return width > 1 and len(lines) > 1 and all(line.count("\t") == width - 1 for line in lines)


def _find_header(path: epath.Path, layout: Layout, data: DataConfig) -> _Header | None:
    """Tries each delimiter on the first lines. None if the file has nothing in it."""
    filled = (
        (number, line)
        for number, line in numbered_lines(path, data.encoding, lone_cr_ends_line=True)
        if line.strip(' ,;"\t\r\n')
    )
    given = data.columns or layout.headerless
    head = list(itertools.islice(filled, 1 if given else HEADER_SEARCH_LINES))
    if not head:
        return None
    delimiters = DELIMITERS[extension(path)]
    candidates = [
        _Header(_names(line, delimiter, layout), delimiter, number)
        for number, line in head
        for delimiter in delimiters
    ]

    def fit(header: _Header) -> tuple[bool, int]:
        found = find_columns(header.names, layout)
        return all(field in found for field in layout.required), len(found)

    best = max(candidates, key=fit)
    has_required, fields_found = fit(best)
    if given and not has_required:
        return _Header(given, _delimiter_for_width(path, len(given), layout, data), line=0)
    if not fields_found:  # Only for the error's list of columns.
        return max(candidates[: len(delimiters)], key=lambda header: len(header.names))
    return best


def _delimiter_for_width(path: epath.Path, width: int, layout: Layout, data: DataConfig) -> str:
    delimiters = DELIMITERS[extension(path)]
    # Any delimiter that is absent gives one column, which proves nothing.
    for delimiter in delimiters if width > 1 else ():
        with contextlib.suppress(UserError, StopIteration):
            _, cells = next(_rows(path, _Header((), delimiter, 0), layout, data))
            if len(cells) >= width and not any(cell.strip() for cell in cells[width:]):
                return delimiter
    return delimiters[0]


def _names(line: str, delimiter: str, layout: Layout) -> list[str]:
    names = next(csv.reader([line], delimiter=delimiter, quoting=_quoting(delimiter, layout)))
    while names and not names[-1].strip():
        names.pop()
    return names


def _rows(
    path: epath.Path, header: _Header, layout: Layout, data: DataConfig
) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows below the header that are not empty, each with its first line."""
    lines = numbered_lines(path, data.encoding, lone_cr_ends_line=True)
    reader = csv.reader(
        (line for number, line in lines if number > header.line),
        delimiter=header.delimiter,
        quoting=_quoting(header.delimiter, layout),
        skipinitialspace=header.padded,
        strict=True,
    )
    start = header.line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield start, cells
            start = header.line + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{origin(path, start)}: a quote is not closed where its field ends ({error}); "
            'inside a quoted field, write " as "", or for a TSV file set data.quoted=false'
        ) from None


def _quoting(delimiter: str, layout: Layout) -> Any:
    return csv.QUOTE_NONE if delimiter == "\t" and not layout.quoted else csv.QUOTE_MINIMAL
