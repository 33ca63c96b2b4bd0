"""A family of Hugging Face models, as tables of config keys and tensors that serve both ways."""

import abc
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from synth_flax.data.tokenizers.transformers_library import quiet_transformers
from synth_flax.errors import UserError
from synth_flax.layers.config import ModelConfig
from synth_flax.pretrained.hub import PREFIX

Json = dict[str, Any]

LANGUAGE_MODELING, TRANSLATION = "language_modeling", "translation"
CLASSIFICATION, MASKED = "classification", "masked_language_modeling"
TOKENS, OUTPUTS = "embedding/tokens", "embedding/outputs"

# Their name for each of our activations, and their other names for the same functions.
ACTIVATIONS = {"relu": "relu", "gelu": "gelu_new", "gelu_exact": "gelu", "silu": "silu"}
_SYNONYMS = {"gelu_pytorch_tanh": "gelu", "gelu_fast": "gelu", "swish": "silu"}
# In any family, a value for one of these changes what `transformers` loads or computes.
_NEVER = (
    *("quantization_config", "auto_map", "transformers_weights"),
    *("per_layer_config", "pruned_heads", "add_cross_attention"),
)


class Layout(NamedTuple):
    """From the arrangement of their tensor to that of our parameter, and back."""

    read: Callable[[np.ndarray], np.ndarray]
    write: Callable[[np.ndarray], np.ndarray]

    def then(self, other: "Layout") -> "Layout":
        return Layout(lambda x: other.read(self.read(x)), lambda x: self.write(other.write(x)))


SAME = Layout(lambda x: x, lambda x: x)
TRANSPOSED = Layout(lambda x: x.T, lambda x: x.T)


def by_head(head_dim: int) -> Layout:
    """Splits a first axis of `H · head_dim` in two."""
    return Layout(
        lambda x: x.reshape(-1, head_dim, *x.shape[1:]), lambda x: x.reshape(-1, *x.shape[2:])
    )


def into_heads(head_dim: int) -> Layout:
    """From `[H · head_dim, W]` to `[H, W, head_dim]`."""
    return by_head(head_dim).then(Layout(lambda x: x.swapaxes(1, 2), lambda x: x.swapaxes(1, 2)))


class Tensor(NamedTuple):
    """Parameters that share a tensor are its consecutive parts along the last axis.

    A file may hold a tied tensor under any of its `other_names`, or under several.
    """

    theirs: str
    ours: str
    layout: Layout = SAME
    other_names: tuple[str, ...] = ()


def linear(
    theirs: str, ours: str, bias: bool, layout: Layout = TRANSPOSED, bias_layout: Layout = SAME
) -> Iterator[Tensor]:
    yield Tensor(f"{theirs}.weight", f"{ours}/kernel", layout)
    if bias:
        yield Tensor(f"{theirs}.bias", f"{ours}/bias", bias_layout)


def norm(theirs: str, ours: str, bias: bool = False) -> Iterator[Tensor]:
    yield Tensor(f"{theirs}.weight", f"{ours}/scale", other_names=(f"{theirs}.gamma",))
    if bias:
        yield Tensor(f"{theirs}.bias", f"{ours}/bias", other_names=(f"{theirs}.beta",))


def to_heads(model: ModelConfig, theirs: str, ours: str) -> Iterator[Tensor]:
    """A projection to queries, keys or values."""
    size, bias = model.head_dim, model.use_bias or model.query_key_value_bias
    return linear(theirs, ours, bias, into_heads(size), by_head(size))


def from_heads(model: ModelConfig, theirs: str, ours: str) -> Iterator[Tensor]:
    return linear(theirs, ours, model.use_bias, TRANSPOSED.then(by_head(model.head_dim)))


def attention(
    model: ModelConfig, theirs: Sequence[str], ours: str, logits: str = "logits/dot_product/"
) -> Iterator[Tensor]:
    """`theirs` names the projections to the query, key, value and output."""
    for name, path in zip(theirs[:3], (f"{logits}query", f"{logits}key", "value"), strict=True):
        yield from to_heads(model, name, f"{ours}/{path}")
    yield from from_heads(model, theirs[3], f"{ours}/output")


class Family(abc.ABC):
    """One `model_type`. An instance is one `config.json`.

    Attributes:
      architectures: our task for each class of `transformers`. An export takes the first that fits.
      keys: our key of `model` for each of theirs that means the same.
      activation_key: their key that names the activation.
      constants: our keys that every model of the family shares.
      fixed: keys whose default is the only value that our blocks can express.
      prefix: starts the names of the tensors, unless the model was saved without a head.
      unused: patterns of tensors that no output depends on.
      code: the modelling file that an export carries, if `transformers` lacks the family.
      parsed_as: the `model_type` whose class then reads the config, as that file is never run.
      stated: the content of `config.json`.
      parsed: the config object that `transformers` makes of that.
      config: the stated keys, with the defaults and the present spellings from `parsed`.
    """

    model_type: ClassVar[str]
    architectures: ClassVar[Mapping[str, str]]
    keys: ClassVar[Mapping[str, str]]
    activation_key: ClassVar[str]
    constants: ClassVar[Mapping[str, Any]]
    fixed: ClassVar[Mapping[str, Any]] = {}
    prefix: ClassVar[str] = ""
    unused: ClassVar[tuple[str, ...]] = ()
    code: ClassVar[str] = ""
    parsed_as: ClassVar[str] = ""

    def __init__(self, name: str, config: Mapping[str, Any]) -> None:
        self.name, self.stated = name, config
        for key in _NEVER:
            if config.get(key) and key not in self.fixed:
                raise self.unsupported(key)
        for key, value in self.fixed.items():
            if config.get(key) not in (None, value):
                raise self.unsupported(key)
        classes: list[str] = config.get("architectures") or [*self.architectures]
        if not set(classes) <= self.architectures.keys():
            raise self.unsupported("architectures")
        self.architecture, self.task = classes[0], self.architectures[classes[0]]
        keys = copy.deepcopy({**config, "name_or_path": name.removeprefix(PREFIX)})
        keys["model_type"] = self.parsed_as or self.model_type
        with quiet_transformers() as transformers:
            try:
                self.parsed = transformers.AutoConfig.for_model(**keys)
            except Exception as error:  # Its checks raise unrelated classes.
                cause = " ".join(str(error).split())
                raise UserError(f"cannot import {name}: config.json is invalid ({cause})") from None
        self.config = {**config, **self.parsed.to_dict()}
        self.model_keys = self._read_keys()

    def _read_keys(self) -> Json:
        """The `model` section of our config."""
        names = {theirs: ours for ours, theirs in ACTIVATIONS.items()} | _SYNONYMS
        if self.config[self.activation_key] not in names:
            raise self.unsupported(self.activation_key)
        return {
            "attention": ("dot_product",),
            "embedding_scale": "none",
            "activation": names[self.config[self.activation_key]],
            "tie_embeddings": bool(self.config.get("tie_word_embeddings", True)),
            **self.constants,
            **{ours: self.config[theirs] for theirs, ours in self.keys.items() if self.has(theirs)},
        }

    @classmethod
    def config_of(cls, model: ModelConfig, task: str, pad_id: int) -> Json:
        """The family's nearest `config.json`. Reading it back shows what it cannot express."""
        return {
            "model_type": cls.model_type,
            "architectures": [name for name, its in cls.architectures.items() if its == task][:1],
            cls.activation_key: ACTIVATIONS[model.activation],
            "tie_word_embeddings": model.tie_embeddings,
            **{theirs: getattr(model, ours) for theirs, ours in cls.keys.items()},
        }

    @abc.abstractmethod
    def tensors(self, model: ModelConfig) -> Iterator[Tensor]:
        """Every tensor of the model, including the output matrix even if that is tied."""

    @property
    def has_separator(self) -> bool:
        """Whether the tokens after the tokenizer's end token have the second token type."""
        return False

    def labels(self) -> list[str]:
        return []

    def has(self, key: str) -> bool:
        return self.config.get(key) is not None

    def unsupported(self, key: str) -> UserError:
        value = self.stated[key] if key in self.stated else self.config[key]
        return UserError(f"cannot import {self.name}: {key} {value} is not supported")
