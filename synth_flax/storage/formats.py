"""The record of a saved model: its format version, its checksum, and migrations of older ones.

Every checkpoint and export is opened through `read_record`, so the rest of the code sees only the
present format. To change the format, add a function to `_MIGRATIONS`, and a fixture to the tests.
A migration describes a release that will never change, so it relies on no other code of ours.
"""

import base64
import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import sentencepiece
import tokenizers
from etils import epath

from synth_flax.errors import UserError
from synth_flax.storage.checksums import json_checksum
from synth_flax.storage.saved import Damaged, unreadable

Record = dict[str, Any]

# What a conversion was made with, if it was saved before one of these keys existed.
_CONVERT_KEYS = {
    **dict.fromkeys(("count", "cache_share", "perplexity_rise")),
    **{"layers": [], "tokens": 8192, "fit_steps": 200, "match_steps": 0, "gate_steps": 36},
}
# Sources that hold rows, and not running text. A name that does not show its format, as of a data
# set in TFDS or on the Hub, counts as rows, since nobody would turn packing on for running text.
_NAMES_ROWS = re.compile(
    r"tfds:.*|hf:(.*/)?[^/.]*|.*\*"
    r"|(?i:.*\.(csv|tsv|jsonl?|ndjson|parquet|pq|arrow|feather|rows)(\.gz|\.zstd?)?)"
)


def _from_1_to_2(record: Record) -> Record:
    """Format 1 has only float32 weights. Its tokenizer has no checksum, so we check that it loads.

    It does not record which tasks came from plugins, so every task is listed as if it did.
    """
    _require_tokenizer(json.dumps(record["tokenizer"]))
    plugins = {"task": dict.fromkeys(_tasks(record))}
    return {"checksums": {}, "dtypes": {}, "plugins": plugins} | record


def _from_2_to_3(record: Record) -> Record:
    """Records where the release behaved otherwise, so that its runs resume as they began."""
    config, lineage = record["config"], dict(record.get("lineage", {}))
    if config.get("init_from"):
        # The source's architecture replaced that of the config file.
        lineage["replaced_file"] = True
    if "conversion" in lineage:
        lineage["conversion"] = _conversion_in_3(record, lineage["conversion"])
    if "chat" in _tasks(record):
        # Its template could leave messages and tools out, and its rows must stay the same.
        record = record | {"tokenizer": record["tokenizer"] | {"whole_chats": False}}
    return record | {"lineage": lineage, "packed_documents": _packed_documents(record)}


def _conversion_in_3(record: Record, made: Record) -> Record:
    """The weights were cropped to the length of training. Version 0.1 also trained all of them.

    Its ranking had no gates, so it is left out. The run still has it in its `ranking` folder.
    """
    keys = made.get("convert keys", {})
    made = {name: value for name, value in made.items() if name != "ranking"}
    made = made | {"cropped": True, "convert keys": _CONVERT_KEYS | keys}
    has_trained_all = "data" in record and not record["config"]["train"].get("freeze")
    return made | {"trains_all": True} if has_trained_all and "match_steps" not in keys else made


def _packed_documents(record: Record) -> bool:
    """Running text was never packed, and only the source's name tells if that is what it held."""
    data = record["config"].get("data", {})
    if not data.get("packing"):
        return False
    # A plugin's task may model language too. That is checked once the plugin has been imported.
    candidates = {"language_modeling", *record.get("plugins", {}).get("task", {})}
    for task in candidates.intersection(_tasks(record)):
        source = data.get("tasks", {}).get(task, {}).get("train") or data.get("train")
        if source is None or _NAMES_ROWS.fullmatch(source):
            return True
    return False


def _tasks(record: Record) -> list[str]:
    return [name.strip() for name in record["config"].get("task", "language_modeling").split("+")]


@functools.lru_cache(maxsize=1)  # A command opens the same record several times.
def _require_tokenizer(text: str) -> None:
    saved = json.loads(text)
    try:
        if saved["kind"] == "hugging_face":
            tokenizers.Tokenizer.from_str(saved["definition"])
        elif saved["kind"] in ("sentencepiece", "lossless_sentencepiece"):
            sentencepiece.SentencePieceProcessor(model_proto=base64.b64decode(saved["model"]))
        elif saved["kind"] != "bytes":
            raise KeyError(saved["kind"])
        for key in ("eos_id", "start_id") if "definition" in saved else ("sentinels",):
            int(saved[key])
    except MemoryError:
        raise
    except Exception as error:  # `tokenizers` raises a plain Exception.
        raise ValueError(f"its tokenizer is broken: {error}") from error


# Each one takes a record of its version to the next.
_MIGRATIONS: dict[int, Callable[[Record], Record]] = {1: _from_1_to_2, 2: _from_2_to_3}
FORMAT_VERSION = max(_MIGRATIONS) + 1


def sealed(record: Mapping[str, Any]) -> Record:
    """The record as a checkpoint saves it, with the version and a checksum of all the rest."""
    whole = json.loads(json.dumps({**record, "format_version": FORMAT_VERSION}))
    whole.pop("record_checksum", None)
    return whole | {"record_checksum": json_checksum(whole)}


def read_json(path: epath.Path, owner: epath.Path | None = None) -> Record:
    """Errors name `owner`, if the file is only a part of that."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise unreadable(owner or path, error) from error
    except ValueError as error:
        raise Damaged(owner or path, error) from error
    if not isinstance(content, dict):
        raise Damaged(owner or path, f"{path.name} is not a JSON object")
    return content


def read_record(file: epath.Path, owner: epath.Path, **parts: epath.Path) -> Record:
    """Checks a record and brings it up to date. `parts` are keys that have files of their own."""
    record = read_json(file, owner)
    version = record.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise Damaged(owner, f"{file.name} has no format version")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{owner} is in format version {version}, and this synth_flax reads "
            f"up to {FORMAT_VERSION}; upgrade synth_flax"
        )
    if "record_checksum" in record and record.pop("record_checksum") != json_checksum(record):
        raise Damaged(owner, "the checksum of its record is wrong")
    record |= {key: read_json(path) for key, path in parts.items()}
    for key, kind in [("config", dict), ("tokenizer", dict), ("labels", list)]:
        if not isinstance(record.get(key), kind):
            raise Damaged(owner, f"{file.name} has no {key}")
    try:
        for older in range(version, FORMAT_VERSION):
            record = _MIGRATIONS[older](record)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(owner, error) from error
    return record | {"format_version": FORMAT_VERSION}
