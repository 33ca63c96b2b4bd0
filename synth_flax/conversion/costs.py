"""What the teacher and the student cost: their parameters, caches and speeds."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from synth_flax.benchmark.decode import decoding_case
from synth_flax.benchmark.timing import Case, time_interleaved
from synth_flax.conversion.request import Request
from synth_flax.data.batching import collate
from synth_flax.data.encoding import Pair, Shape
from synth_flax.layers.layer_groups import unstack_layers
from synth_flax.models.networks import Batch, MaskedLanguageModel, Network, Variables
from synth_flax.models.parameters import count_parameters
from synth_flax.models.shapes import cache_bytes, unscanned
from synth_flax.parallel.mesh import batch_shards, global_batch, local_rows
from synth_flax.tasks.task import Metrics

TIMED_TOKENS, TIMED_STEPS, TIMED_RUNS = 512, 16, 3
# A device decodes this many rows at once, or fewer if their caches would hold more tokens.
DECODED_ROWS, CACHED_TOKENS = 8, 2**15


def compare_costs(
    models: Sequence[tuple[Network, Variables]], request: Request, mesh: Mesh
) -> list[Metrics]:
    """Timing a whole context would take minutes, so it is done only for `convert.report_length`."""
    config, given, length = request.config, request.options.report_length, request.report_length
    decodes, shards = "decoder" in config.architecture.sides, batch_shards(mesh)
    if decodes:
        shape = config.limits._replace(target=given or config.limits.target)
    else:
        shape = Shape(length, length if config.architecture is MaskedLanguageModel else 1)
    cached = given or min(length, CACHED_TOKENS // DECODED_ROWS)
    rows = shards * max(TIMED_TOKENS // max(shape), 1)
    decoded = shards * min(max(CACHED_TOKENS // max(shape.source, cached), 1), DECODED_ROWS)
    steps, cases = min(TIMED_STEPS, cached // 2), {}
    for number, (network, variables) in enumerate(models):
        # Decoding needs the layers apart, and taking them apart is not to be timed.
        network, variables = unscanned(network), unstack_layers(variables)
        arguments = variables, _made_up_batch(shape, rows, mesh)
        cases[f"{number} reads"] = Case(functools.partial(_read, network), arguments, mesh)
        if decodes and steps:
            prompts = _made_up_batch(shape._replace(target=1), decoded, mesh)
            case = decoding_case(network, variables, prompts, cached - steps, steps, mesh)
            cases[f"{number} writes"] = case
    timings = time_interleaved(cases, TIMED_RUNS)

    def costs(number: int, network: Network, variables: Variables) -> Metrics:
        reading = round(rows * sum(shape) / timings[f"{number} reads"].median)
        found: Metrics = {
            "parameters": count_parameters(variables["params"]),
            "length": length,
            "cache_bytes": cache_bytes(network, length),
            "tokens_per_second": reading,
        }
        if writing := timings.get(f"{number} writes"):
            found |= {"prefill_length": shape.target, "prefill_tokens_per_second": reading}
            found |= {"decode_length": cached, "decode_batch": decoded}
            found["decode_tokens_per_second"] = round(decoded * steps / writing.median, 1)
        return found

    return [costs(number, *model) for number, model in enumerate(models)]


def _made_up_batch(shape: Shape, rows: int, mesh: Mesh) -> Batch:
    pair = Pair(np.ones(shape.source, int), np.ones(shape.target + 1, int))
    return global_batch(mesh, collate([[pair]] * len(local_rows(mesh, rows)), shape), rows)


def _read(network: Network, variables: Variables, batch: Batch) -> Any:
    """A decoder's prefill, or any other network's forward pass."""
    if "decoder" not in network.sides:
        logits: Any = network.apply(variables, batch)
        return logits.argmax(-1)
    memory, tokens = network.apply(variables, batch, method="encode"), batch["inputs"]
    prefill = functools.partial(network.apply, method="prefill")
    return prefill(variables, tokens, batch["weights"], memory, tokens.shape[1])
