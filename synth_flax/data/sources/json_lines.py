"""Files with one JSON object on each line."""

import json
from collections.abc import Iterator
from typing import Any

from etils import epath

from synth_flax.data.config import DataConfig
from synth_flax.data.records import Layout, Record
from synth_flax.data.sources.columns import match_columns
from synth_flax.data.sources.decoding import numbered_lines, origin
from synth_flax.errors import UserError

_EXPECTED = "each line must be one JSON object"


def read_json_lines(path: epath.Path, layout: Layout, data: DataConfig) -> Iterator[Record]:
    keys: list[str] = []
    for number, line in numbered_lines(path, data.encoding):
        if not line.strip():
            continue
        where = origin(path, number)
        row = _parse(line, where)
        if not keys or list(row) != keys:
            keys = list(row)
            positions = match_columns(keys, layout, where)
        fields = {field: row[keys[i]] for field, i in positions.items()}
        if "\\ud" in line or "\\uD" in line:
            _require_whole_characters(fields, where)
        yield Record(fields, where)


def _parse(line: str, where: str) -> dict[str, Any]:
    if not line.lstrip().startswith("{"):
        raise UserError(f"{where}: {_EXPECTED}, but this one starts {line.strip()[:20]!r}")
    try:
        return json.loads(line.rstrip())
    except json.JSONDecodeError as error:
        raise UserError(
            f"{where}: broken JSON ({error.msg}: column {error.colno}); {_EXPECTED}"
        ) from None
    except (ValueError, RecursionError):
        raise UserError(f"{where}: the JSON nests too deeply, or has too long a number") from None


def _require_whole_characters(fields: dict[str, Any], where: str) -> None:
    try:
        json.dumps(fields, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise UserError(f"{where}: {half} is a lone surrogate, half of a character") from None
