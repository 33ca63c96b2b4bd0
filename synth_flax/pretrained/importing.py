"""Reads a Hugging Face folder from its JSON and safetensors alone, explaining every tensor."""

import dataclasses
import fnmatch
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from synth_flax.errors import UserError
from synth_flax.layers.config import ModelConfig
from synth_flax.pretrained import generation, sentence_transformers, tokenizer_files
from synth_flax.pretrained.bert import Bert, DistilBert, Roberta
from synth_flax.pretrained.family import (
    LANGUAGE_MODELING,
    MASKED,
    OUTPUTS,
    TOKENS,
    Family,
    Json,
    Tensor,
)
from synth_flax.pretrained.gpt2 import Gpt2
from synth_flax.pretrained.hub import PREFIX, read_origin
from synth_flax.pretrained.llama import Llama, Mistral, Qwen2, Qwen3, SynthesizerLlama
from synth_flax.pretrained.t5 import T5
from synth_flax.storage.exports import CONFIG, WEIGHTS, open_tensors
from synth_flax.storage.formats import read_json
from synth_flax.storage.saved import NamedArrays

log = logging.getLogger(__name__)

# If several families fit a model equally well, its export takes the first.
_FAMILIES: list[type[Family]] = [T5, Gpt2, Llama, Mistral, Qwen2, Qwen3, DistilBert, Roberta, Bert]
_FAMILIES += [SynthesizerLlama]
FAMILIES = {family.model_type: family for family in _FAMILIES}

INDEX, ADAPTER = f"{WEIGHTS}.index.json", "adapter_config.json"
FILES = [CONFIG, WEIGHTS, INDEX, "model-*-of-*.safetensors", ADAPTER]
FILES += [generation.FILE, *tokenizer_files.FILES, *sentence_transformers.FILES]


def family_of(name: str, config: Mapping[str, Any]) -> Family:
    kind = str(config.get("model_type"))
    if kind not in FAMILIES:
        raise UserError(
            f"cannot import {name}: its architecture is {kind!r}, and only "
            f"{', '.join(sorted(FAMILIES))} are supported"
        )
    try:
        return FAMILIES[kind](name, config)
    except (TypeError, AttributeError, KeyError) as error:
        raise UserError(f"cannot import {name}: its {CONFIG} is malformed ({error})") from error


def import_model(name: str, folder: epath.Path, config: Mapping[str, Any]) -> NamedArrays:
    family = family_of(name, config)
    stored = StoredTensors(family, open_tensors(_weight_files(name, folder)))
    defaults = generation.read_generation(folder, family)
    try:
        tokenizer = tokenizer_files.read_tokenizer(folder, family, defaults)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot import the tokenizer of {name}: {error}") from error
    keys = family.model_keys | {"embedding_rows": family.config["vocab_size"]}
    keys["tie_embeddings"] = stored.is_tied(ModelConfig(**keys))
    if family.has_separator:
        keys["separator_id"] = tokenizer.eos_id
    settings: Json = {
        "task": family.task,
        "model": keys | {"attention": list(keys["attention"])},
        "tokenizer": {
            "kind": "pretrained",
            "vocab_size": tokenizer.size,
            "special_tokens": tokenizer.options.special_tokens,
        },
        "decode": generation.decode_keys(defaults, family),
        "train": {"batch_size": 4 if family.task == LANGUAGE_MODELING else 16},
    }
    record = {"config": settings, "tokenizer": tokenizer.to_json(), "labels": family.labels()}
    record["lineage"] = sentence_transformers.read_lineage(name, folder) | read_origin(name, folder)
    read = functools.partial(stored.variables, ModelConfig(**keys), tokenizer.size)
    return NamedArrays(folder, 0, record, read)


def _weight_files(name: str, folder: epath.Path) -> list[epath.Path]:
    if (folder / ADAPTER).exists():
        raise UserError(f"cannot import {name}: it has an {ADAPTER}; merge the adapter in first")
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


@dataclasses.dataclass(frozen=True)
class Rearranged:
    """A tensor that is read, and given another layout, only when it is asked for."""

    stored: Any
    rearrange: Callable[[np.ndarray], np.ndarray]
    dtype: Any = None

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        # A broadcast scalar gives the new shape without reading or allocating anything.
        return self.rearrange(np.broadcast_to(np.int8(0), self.stored.shape)).shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.rearrange(np.asarray(self.stored)), dtype)


class StoredTensors:
    """A folder's tensors, none of which is read before it is needed."""

    def __init__(self, family: Family, tensors: Mapping[str, Any]) -> None:
        self._family = family
        self._tensors = {self._short(name): tensor for name, tensor in tensors.items()}

    def is_tied(self, model: ModelConfig) -> bool:
        """As in `transformers`, a stored output matrix that differs unties the embeddings."""
        table = {tensor.ours: tensor for tensor in self._family.tensors(model)}
        if OUTPUTS not in table:
            return True
        names = self._names(table[TOKENS])[:1] + self._names(table[OUTPUTS])
        return model.tie_embeddings and self._are_equal(names)

    def variables(self, model: ModelConfig, vocabulary: int) -> dict[str, Rearranged]:
        family, table = self._family, {x.ours: x for x in self._family.tensors(model)}
        if not self._are_equal(names := self._names(table[TOKENS])):
            raise UserError(f"cannot import {family.name}: its {' and '.join(names)} differ")
        if model.tie_embeddings and OUTPUTS in table:
            other_names = (*table[TOKENS].other_names, table.pop(OUTPUTS).theirs)
            table[TOKENS] = table[TOKENS]._replace(other_names=other_names)
        variables = {path: self._parameter(tensor) for path, tensor in table.items()}
        explained = {name for tensor in table.values() for name in self._names(tensor)}
        for name in sorted(self._tensors.keys() - explained):
            if not any(fnmatch.fnmatchcase(name, pattern) for pattern in family.unused):
                raise UserError(f"cannot import {family.name}: nothing explains its tensor {name}")
        if family.task == MASKED and not model.output_transform:
            log.warning(f"{family.name} has no head, so it cannot fill masks until it is trained")
        if (missing := vocabulary - family.config["vocab_size"]) > 0:
            log.warning(f"{missing} added tokens have no embedding, and are given the mean one")
            grow = functools.partial(_with_mean_rows, missing)
            by_token = [TOKENS, OUTPUTS, *(["head/bias"] if family.task == MASKED else [])]
            grown = variables.keys() & by_token
            variables |= {path: Rearranged(variables[path], grow) for path in grown}
        return {f"params/{path}": parameter for path, parameter in variables.items()}

    def _parameter(self, tensor: Tensor) -> Rearranged:
        problem = f"cannot import {self._family.name}: it lacks the tensor"
        names = self._names(tensor)
        if not names:
            raise UserError(f"{problem} {self._short(tensor.theirs)}")
        parameter = Rearranged(self._tensors[names[0]], tensor.layout.read)
        try:
            _ = parameter.shape
        except ValueError:
            raise UserError(f"{problem} {names[0]} in a shape that fits its config") from None
        return parameter

    def _names(self, tensor: Tensor) -> list[str]:
        """The names that the tensor is stored under."""
        names = map(self._short, (tensor.theirs, *tensor.other_names))
        return [name for name in names if name in self._tensors]

    def _short(self, name: str) -> str:
        return name.removeprefix(self._family.prefix)

    def _are_equal(self, names: Sequence[str]) -> bool:
        tensors = [self._tensors[name] for name in names]
        return all(np.array_equal(tensors[0], other) for other in tensors[1:])


def _with_mean_rows(count: int, matrix: np.ndarray) -> np.ndarray:
    """A mean row gets at most 1 / vocabulary of the probability, so the others hardly change."""
    mean = matrix.mean(0, np.float32, keepdims=True).astype(matrix.dtype)
    return np.concatenate([matrix, mean.repeat(count, axis=0)])
