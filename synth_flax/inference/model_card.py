"""The model card of an export: what the model is, where it came from, and how to open it."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import yaml
from tabulate import tabulate

from synth_flax.layers.config import ModelConfig, Side
from synth_flax.models.parameters import count_parameters
from synth_flax.pretrained.hub import BASE_LICENCE
from synth_flax.progress import printable
from synth_flax.rounding import significant

if TYPE_CHECKING:
    from synth_flax.inference.trained_model import TrainedModel

_INTRODUCTION = """# A synth_flax model

synth_flax is a JAX library for Synthesizer attention
([Tay et al., 2020](https://arxiv.org/abs/2005.00743))."""
_CREDIT = "It is derived from its base model, whose licence and limits apply to it too."
_HEADS = """## Heads of the {side}

Of its {total} heads of keys and values, {local} are local. A local head sees only the tokens within
its layer's window, and the sinks, which begin the text. The table lists each variant's heads."""
_SCORES = """## Scores

`synth-flax convert` measured these on its evaluation data, before and after the conversion."""
_PASS_KEYS = """`pass_keys` is the percentage of keys that the model repeated correctly when each
was hidden `pass_keys_distance` tokens earlier in a text."""
_USE = """## Use

```python
import synth_flax

model = synth_flax.load("path/to/this/folder")  # or "hf:OWNER/NAME"
model.{method}(["Some text"])
```"""
_WITH_CODE = """`transformers` runs the PyTorch file in this folder, so read that first.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = "path/to/this/folder"
model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True, padding_side="left")
```"""


def model_card(
    trained: "TrainedModel", library: str, scores: dict[str, Any], has_code: bool = False
) -> str:
    """`scores` is empty, or has a conversion's scores `before` and `after`."""
    header: dict[str, object] = {"library_name": library, "tags": ["synthesizer", "jax"]}
    model, sides, paragraphs = trained.config.model, trained.network.sides, [_INTRODUCTION]
    if trained.base_model:
        header["base_model"] = trained.base_model
    if trained.base_model or _licence(trained):
        header[BASE_LICENCE] = _licence(trained)
        paragraphs.append(_CREDIT)
    facts = [f"{name}: {json.dumps(x, ensure_ascii=False)}" for name, x in _facts(trained)]
    paragraphs.append(_verbatim("\n".join(facts)))
    for side in sides:
        paragraphs += _heads(model, side) if _has_local_heads(model, side) else []
    if scores:
        before, after = scores["before"], scores["after"]
        rows = [(name, _score(before.get(name)), _score(after[name])) for name in after]
        paragraphs += [_SCORES, _table(rows, ["", "before", "after"])]
        paragraphs += [_PASS_KEYS] if "pass_keys" in after else []
    generates = trained.labels or "decoder" in sides
    paragraphs.append(_USE.format(method="generate" if generates else "embed"))
    paragraphs += [_WITH_CODE] if has_code else []
    return f"---\n{yaml.safe_dump(header)}---\n\n" + "\n\n".join(paragraphs) + "\n"


def _facts(trained: "TrainedModel") -> Iterator[tuple[str, object]]:
    config, model, sides = trained.config, trained.config.model, trained.network.sides
    if trained.base_model:
        yield "base model", trained.base_model
    if licence := _licence(trained):
        yield "base model's licence", licence
    yield "task", config.task
    yield "parameters", count_parameters(trained.variables["params"])
    yield "width", model.width
    yield "heads", model.num_heads
    yield "position bias", model.position_bias
    yield "vocabulary", trained.tokenizer.size
    yield "training steps", trained.step
    for side in sides:
        if not _has_local_heads(model, side):  # Otherwise a table has the variants.
            yield f"{side} attention", model.variants(side)
        yield f"{side} context", model.context(side) or "any length"
    if any(_has_local_heads(model, side) for side in sides):
        yield "sinks", model.sinks
    if len(sides) == 2:
        yield "cross-attention", model.cross_variants()
    if trained.labels:
        yield "labels", trained.labels
    if config.data.prefix:
        yield "prefix", config.data.prefix


def _licence(trained: "TrainedModel") -> str:
    """The base model's, or nothing if its card stated none."""
    return str(trained._saved.lineage.get("base_licence") or "")


def _has_local_heads(model: ModelConfig, side: Side) -> bool:
    return any(mixture.local_part for mixture in model.mixtures(side))


def _heads(model: ModelConfig, side: Side) -> list[str]:
    rows, local = [], 0
    for layer, (variant, window, _) in enumerate(model.layer_kinds(side)):
        row = {"layer": str(layer), "window": ""}
        for group, mixture in model.group_mixtures(side, variant, window).items():
            row[group.variant] = ",".join(map(str, group.kv_heads))
            if mixture.local_part:
                row["window"], local = str(window), local + len(group.kv_heads)
        rows.append(row)
    total = len(rows) * (model.num_kv_heads or model.num_heads)
    return [_HEADS.format(side=side, total=total, local=local), _table(rows, "keys")]


def _score(value: object) -> object:
    return significant(value, 4) if isinstance(value, float) else value


def _table(rows: Sequence[Any], headings: Sequence[str]) -> str:
    return _verbatim(tabulate(rows, headings, "plain", disable_numparse=True))


def _verbatim(text: str) -> str:
    """In a block of code, a user's labels, prefixes and names stay text."""
    return textwrap.indent(printable(text), "    ")
