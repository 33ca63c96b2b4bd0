"""Files with one JSON object on each line."""

import functools
import json
from collections.abc import Iterator
from typing import Any

from etils import epath

from synth_flax.data.config import DataConfig
from synth_flax.data.records import Layout, Record, Row, match_columns
from synth_flax.data.sources.lines import origin, require_decoded, unchecked_lines
from synth_flax.errors import UserError

_EXPECTED = "each line must be one JSON object"


def read_json_lines(path: epath.Path, layout: Layout, data: DataConfig) -> Iterator[Row]:
    @functools.lru_cache(maxsize=64)  # Most lines have the same keys.
    def keys_by_field(keys: tuple[str, ...]) -> dict[str, str]:
        return {field: keys[i] for field, i in match_columns(keys, layout, where).items()}

    for number, line in unchecked_lines(path, data.encoding):
        if not line.strip():
            continue
        where = origin(path, number)
        if number == 1 and line.lstrip().startswith("["):
            raise UserError(f"{where}: {_EXPECTED}, not an array; `jq -c '.[]'` converts one")
        try:
            require_decoded(line, path, number, data.encoding)
            row = _parse(line, where)
            keys = tuple(row)
            fields = {field: row[key] for field, key in keys_by_field(keys).items()}
            if "\\ud" in line or "\\uD" in line:
                _require_whole_characters(fields, where)
            yield Record(fields, where, keys)
        except UserError as fault:
            yield fault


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
