"""`export`: a model's weights, config and tokenizer, with a card that describes them."""

import dataclasses
import json
import textwrap
from collections.abc import Sequence

import jax
import yaml

from synth_flax import files
from synth_flax.config.building import LENGTH_KEYS
from synth_flax.config.records import model_record, select, without
from synth_flax.config.schema import flatten
from synth_flax.config.yaml_files import nest, override_layer
from synth_flax.errors import UserError
from synth_flax.experiment.trained_model import TrainedModel, load
from synth_flax.layers.layer_groups import unstack_layers
from synth_flax.models.parameters import count_parameters
from synth_flax.runs.exports import EXPORT_FILES, write_export
from synth_flax.tasks.datasets import Vocabulary

# These name places on the machine that trained the model, or no longer apply.
_LEFT_OUT = (
    *("workdir", "init_from", "tokenizer.path", "data.cache_dir"),
    *("parallel.*", "distill.*", "lora.*"),
)


def export(model: str, out: str, overrides: Sequence[str] = (), overwrite: bool = False) -> None:
    folder = files.absolute(out)
    if files.is_remote(folder):
        raise UserError(f"export writes to a local folder, and {out} is not one")
    files.require_free(folder, overwrite, EXPORT_FILES)
    if lengths := select(override_layer(overrides), LENGTH_KEYS):
        raise UserError(f"export cannot change {' or '.join(lengths)}; init_from and convert can")
    trained = load(model, overrides)
    config = trained.config
    config = dataclasses.replace(config, model=dataclasses.replace(config.model, scan=False))
    vocabulary = Vocabulary(trained.tokenizer, trained.labels)
    record = model_record(config, vocabulary, {"base_model": trained.base_model})
    record |= {"config": nest(without(flatten(record["config"]), _LEFT_OUT)), "step": trained.step}
    variables = unstack_layers(jax.device_get(trained.variables))
    with files.whole_folder(folder) as partial:
        write_export(partial, record, variables, _card(trained))
        files.require_free(folder, overwrite, EXPORT_FILES)


def _card(trained: TrainedModel) -> str:
    config, model = trained.config, trained.config.model
    header: dict[str, object] = {"library_name": "synth_flax", "tags": ["synthesizer", "jax"]}
    facts: dict[str, object] = {
        "task": config.task,
        "parameters": count_parameters(trained.variables["params"]),
        "width": model.width,
        "heads": model.num_heads,
        "position bias": model.position_bias,
        "vocabulary": trained.tokenizer.size,
        "training steps": trained.step,
    }
    for side in trained.network.sides:
        facts |= {f"{side} attention": model.variants(side), f"{side} length": model.length(side)}
    if trained.labels:
        facts["labels"] = trained.labels
    if config.data.prefix:
        facts["prefix"] = config.data.prefix
    credit = ""
    if trained.base_model:
        header["base_model"] = trained.base_model
        credit = "It is derived from its base model, whose licence and limits apply to it too.\n"
    # In a block of code, labels and prefixes stay text.
    lines = [f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in facts.items()]
    return _CARD.format(
        header=yaml.safe_dump(header),
        credit=credit,
        facts=textwrap.indent("\n".join(lines), "    "),
    )


_CARD = """---
{header}---

# A synth_flax model

synth_flax is a JAX library for Synthesizer attention
([Tay et al., 2020](https://arxiv.org/abs/2005.00743)).
{credit}
{facts}

```python
import synth_flax

model = synth_flax.load("path/to/this/folder")  # or "hf:OWNER/NAME"
model.generate(["Some text"])
```
"""
