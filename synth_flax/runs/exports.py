"""An exported folder: safetensors, a config, a tokenizer and a model card."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.numpy
from etils import epath
from flax.traverse_util import flatten_dict

from synth_flax.runs.saved import FORMAT_VERSION, Damaged, NamedArrays, read_record

MODEL_TYPE = "synth_flax"
CONFIG, WEIGHTS, CARD = "config.json", "model.safetensors", "README.md"
# Not `tokenizer.json`, which Hugging Face's tools would take for one of theirs.
TOKENIZER = "tokenizer.synth_flax.json"
EXPORT_FILES = (CONFIG, WEIGHTS, TOKENIZER, CARD)


def write_export(
    folder: epath.Path, record: Mapping[str, Any], variables: Mapping[str, Any], card: str
) -> None:
    arrays = {k: np.ascontiguousarray(v) for k, v in flatten_dict(variables, sep="/").items()}
    (folder / WEIGHTS).write_bytes(safetensors.numpy.save(arrays))
    (folder / CARD).write_bytes(card.encode())
    config = {"model_type": MODEL_TYPE, "format_version": FORMAT_VERSION, **record}
    (folder / TOKENIZER).write_bytes(json.dumps(config.pop("tokenizer")).encode())
    (folder / CONFIG).write_bytes(json.dumps(config, indent=2, ensure_ascii=False).encode() + b"\n")


def read_export(folder: epath.Path) -> NamedArrays:
    record = read_record(folder / CONFIG, folder)
    record["tokenizer"] = read_json(folder / TOKENIZER)
    step = record.get("step", 0)
    return NamedArrays(folder, step, record, lambda: read_tensors([folder / WEIGHTS]))


def read_json(path: epath.Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Damaged(path, error) from error
    if not isinstance(content, dict):
        raise Damaged(path, "it is not a JSON object")
    return content


def read_tensors(paths: Sequence[epath.Path], only: Sequence[str] = ()) -> dict[str, np.ndarray]:
    tensors = {}
    for path in paths:
        try:
            with safetensors.safe_open(path, "numpy") as file:
                names = set(file.keys())
                for name in names.intersection(only) if only else names:
                    tensors[name] = file.get_tensor(name)
        except (OSError, safetensors.SafetensorError) as error:
            raise Damaged(path, error) from error
    return tensors
