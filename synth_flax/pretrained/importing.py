"""Reads a Hugging Face folder from its JSON and safetensors alone, explaining every tensor."""

import fnmatch
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from synth_flax.errors import UserError
from synth_flax.pretrained.family import Family
from synth_flax.pretrained.gpt2 import Gpt2
from synth_flax.pretrained.hub import PREFIX
from synth_flax.pretrained.t5 import T5
from synth_flax.runs.exports import CONFIG, WEIGHTS, read_json, read_tensors
from synth_flax.runs.saved import NamedArrays

FAMILIES: dict[str, type[Family]] = {"t5": T5, "gpt2": Gpt2}

INDEX = f"{WEIGHTS}.index.json"
TOKENIZER_FILES = ["tokenizer.json", "spiece.model", "vocab.json", "merges.txt"]
FILES = [CONFIG, WEIGHTS, INDEX, "model-*-of-*.safetensors", *TOKENIZER_FILES]
OUTPUT_MATRIX = "lm_head.weight"


def family_of(name: str, config: Mapping[str, Any]) -> Family:
    kind = str(config.get("model_type"))
    if kind not in FAMILIES:
        raise UserError(
            f"cannot import {name}: its architecture is {kind!r}, and only the T5 and GPT-2 "
            "families are supported"
        )
    return FAMILIES[kind](name, config)


def import_model(name: str, folder: epath.Path, config: Mapping[str, Any]) -> NamedArrays:
    family, paths = family_of(name, config), _weight_files(name, folder)
    untied = _is_untied(family, paths)
    settings = family.settings(untied)
    try:
        tokenizer = family.tokenizer(folder)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot import the tokenizer of {name}: {error}") from error
    settings["model"] |= {
        "attention": "dot_product",
        "tie_embeddings": not untied,
        "embedding_rows": family.config["vocab_size"],
    }
    settings["tokenizer"] = {"kind": "pretrained", "vocab_size": tokenizer.size}
    record: dict[str, Any] = {"config": settings, "tokenizer": tokenizer.to_json(), "labels": []}
    if name.startswith(PREFIX):
        record["lineage"] = {"base_model": name.removeprefix(PREFIX).partition("@")[0]}
    return NamedArrays(folder, 0, record, functools.partial(_variables, family, paths, untied))


def _weight_files(name: str, folder: epath.Path) -> list[epath.Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if not (folder / INDEX).exists():
        or_else = ", or that is not cached and there is no network" * name.startswith(PREFIX)
        raise UserError(
            f"cannot import {name}: it has no {WEIGHTS}{or_else}. Pickled weights are never read, "
            "since they can run code"
        )
    shards = set(read_json(folder / INDEX).get("weight_map", {}).values())
    return [folder / epath.Path(shard).name for shard in sorted(shards)]


def _is_untied(family: Family, paths: list[epath.Path]) -> bool:
    """The tensors decide, as a config may say `tied` beside a matrix that is not a copy."""
    tensors = read_tensors(paths, only=[OUTPUT_MATRIX])
    if not tensors:  # An untied model without one is then refused for the lack.
        return not family.config.get("tie_word_embeddings", True)
    embeddings = read_tensors(paths, only=[family.embedding, family.prefix + family.embedding])
    return not any(np.array_equal(tensors[OUTPUT_MATRIX], x) for x in embeddings.values())


def _variables(family: Family, paths: list[epath.Path], untied: bool) -> dict[str, np.ndarray]:
    tensors = {name.removeprefix(family.prefix): x for name, x in read_tensors(paths).items()}

    def take(name: str) -> np.ndarray:
        if name not in tensors:
            raise UserError(f"cannot import {family.name}: it lacks the tensor {name}")
        return tensors.pop(name)

    parameters = {"embedding/tokens": take(family.embedding), **dict(family.parameters(take))}
    if untied:
        parameters["embedding/outputs"] = take(OUTPUT_MATRIX)
    for name in tensors:
        if not any(fnmatch.fnmatchcase(name, unused) for unused in (OUTPUT_MATRIX, *family.unused)):
            raise UserError(f"cannot import {family.name}: nothing explains its tensor {name}")
    return {f"params/{path}": array for path, array in parameters.items()}
