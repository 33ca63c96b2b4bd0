"""`convert`: saves the student as step 0 of a run, which the ordinary trainer then resumes."""

import dataclasses
import functools
import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from synth_flax import files
from synth_flax.benchmark.timing import Case, time_interleaved
from synth_flax.config.records import saved_config
from synth_flax.config.run import Config
from synth_flax.conversion.request import Destination, Request
from synth_flax.conversion.surgery import Surgery
from synth_flax.data.batching import collate
from synth_flax.data.encoding import Pair, Shape
from synth_flax.errors import UserError
from synth_flax.experiment import parts
from synth_flax.experiment.restoring import Origin, restore_variables, saved_vocabulary
from synth_flax.experiment.trainer import Trainer
from synth_flax.inference.evaluation import evaluate
from synth_flax.inference.predictor import Predictor
from synth_flax.models.networks import Batch, Network, Variables
from synth_flax.models.parameters import LayerAddress, count_parameters
from synth_flax.models.shapes import cache_bytes
from synth_flax.parallel.agreement import failing_together, gather, require_same
from synth_flax.parallel.hosts import join_hosts
from synth_flax.parallel.mesh import batch_shards, build_mesh, global_batch, local_rows
from synth_flax.pretrained.locate import open_model
from synth_flax.runs.checkpoints import checksum
from synth_flax.runs.saved import newest_whole
from synth_flax.tasks.evaluation_set import EvaluationSet
from synth_flax.tasks.task import Metrics

TIMED_TOKENS = 1024
TIMED_RUNS = 3
log = logging.getLogger(__name__)


class Measured(NamedTuple):
    network: Network
    variables: Variables
    quality: Metrics


def compare_models(models: Mapping[str, Measured], limits: Shape, mesh: Mesh) -> dict[str, Metrics]:
    """The speed is that of a forward pass over rows of the greatest length."""
    rows = batch_shards(mesh) * max(TIMED_TOKENS // max(limits), 1)
    pair = Pair(np.ones(limits.source, int), np.ones(limits.target + 1, int))
    batch = global_batch(mesh, collate([[pair]] * len(local_rows(mesh, rows)), limits), rows)
    cases = {
        name: Case(functools.partial(_predict, model.network), (model.variables, batch), mesh)
        for name, model in models.items()
    }
    timings = time_interleaved(cases, TIMED_RUNS)
    return {
        name: {
            **model.quality,
            "parameters": count_parameters(model.variables["params"]),
            "cache_bytes": cache_bytes(model.network),
            "tokens_per_second": round(rows * sum(limits) / timings[name].median),
        }
        for name, model in models.items()
    }


def _predict(network: Network, variables: Variables, batch: Batch) -> jax.Array:
    logits: Any = network.apply(variables, batch)
    return logits.argmax(-1)


class Converted(NamedTuple):
    layers: list[LayerAddress]
    before: Metrics
    after: Metrics


def convert(model: str, out: str, overrides: Iterable[str], overwrite: bool = False) -> Converted:
    return Conversion(model, out, overrides).run(overwrite)


class Conversion:
    """Making one checks the request and reads the evaluation data, and writes nothing."""

    def __init__(self, model: str, out: str, overrides: Iterable[str]) -> None:
        saved, self.out = open_model(model), files.absolute(out)
        if files.is_within(saved.path, self.out):
            raise UserError(f"{out} holds the model to convert; choose another folder")
        self.request = Request.read(saved, model, out, overrides)
        config = self.request.config
        join_hosts(config.parallel)
        with failing_together():
            parts.require_same_config(config)
            self.mesh, self.vocabulary = build_mesh(config.parallel), saved_vocabulary(saved)
            if config.tokenizer.special_tokens != saved_config(saved).tokenizer.special_tokens:
                tokenizer = self.vocabulary.tokenizer
                ruled = tokenizer.with_options(special_tokens=config.tokenizer.special_tokens)
                self.vocabulary = self.vocabulary._replace(tokenizer=ruled)
            if config.train.steps:
                parts.check_mesh(config, self.mesh)
            self.teacher = Origin.for_teacher(model, config, self.vocabulary)
            widest = self.request.with_layers(self.request.candidates(self.teacher.transfer.after))
            parts.check_memory(widest, self.mesh, training=config.train.steps > 0)
            Origin.for_run(saved, widest, self.vocabulary)  # Refuses what no transfer explains.
            self.sets = self._evaluation_sets()
            if jax.process_count() > 1:
                require_same(self._inputs())

    def run(self, overwrite: bool) -> Converted:
        teacher = self.teacher.transfer.after
        variables = self.teacher.variables(self.mesh, self.request.config.seed)
        of_teacher = gather(int(checksum(variables)))[0]
        destination = Destination(self.out, self.request, self.vocabulary, of_teacher, overwrite)
        if (layers := destination.layers_begun()) is None:
            layers = self._begin(destination, variables)
        else:
            log.info(f"{self.out} already holds this conversion, so it goes on from there")
        config = self.request.with_layers(layers)
        after = self._recovered(config)
        before = Measured(teacher, variables, self._quality(teacher, variables))
        report = compare_models({"before": before, "after": after}, config.limits, self.mesh)
        return Converted(layers, **report)

    def _inputs(self) -> dict[str, Any]:
        """What the hosts must agree on, besides the config and the training data."""
        options = dataclasses.asdict(self.request.options)
        return {f"convert.{key}": value for key, value in options.items()} | {
            "the digest of MODEL": parts.digest_of_model(self.teacher.saved),
            "the digest of data.eval": [parts.digest_of_tokens(data) for data in self.sets],
        }

    def _evaluation_sets(self) -> list[EvaluationSet]:
        config = self.request.config
        try:
            return parts.evaluation_sets(config, self.vocabulary)
        except UserError as error:
            if config.train.steps or self.request.names_data:
                raise
            # The model has no data of its own, or that is on another machine.
            log.warning(f"quality is not measured: {error}")
            return []

    def _begin(self, destination: Destination, variables: Variables) -> list[LayerAddress]:
        teacher = self.teacher.transfer.after
        surgery = Surgery(self.request, self.vocabulary, teacher, variables, self.mesh)
        layers = surgery.chosen_layers()
        config = self.request.with_layers(layers)
        if config.train.steps:  # What the trainer would refuse must not replace an earlier run.
            Trainer(dataclasses.replace(config, workdir=os.fspath(self.out / "never written")))
        _, student = surgery.student(layers)
        destination.save_start(layers, student, self.teacher.saved.lineage, surgery.read_text)
        log.info(f"converted {', '.join(map(str, layers)) or 'no layer'}; saved in {self.out}")
        return layers

    def _recovered(self, config: Config) -> Measured:
        quality = Trainer(config).run() if config.train.steps else None
        network = self.teacher.transfer.after.clone(config=config.model)
        _, variables = newest_whole(
            open_model(self.out), lambda saved: restore_variables(saved, network, self.mesh)
        )
        return Measured(network, variables, quality or self._quality(network, variables))

    def _quality(self, network: Network, variables: Variables) -> Metrics:
        if not self.sets:
            return {}
        config, (tokenizer, labels) = self.request.config, self.vocabulary
        predictor = Predictor(network, tokenizer, self.mesh, config.train.rows_at_once)
        return evaluate(predictor, variables, self.sets, labels, config.decode).metrics
