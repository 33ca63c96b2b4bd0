"""Sets a run up, fresh or resumed, and trains it to its last step."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any

import jax

from synth_flax.config.records import (
    checkpoint_to_resume,
    is_finished,
    model_record,
    saved_config,
    select,
)
from synth_flax.config.run import Config
from synth_flax.data.loader import Schedule, load_batches
from synth_flax.errors import UserError, require_known
from synth_flax.experiment import parts
from synth_flax.experiment.parts import check_table_memory
from synth_flax.experiment.restoring import Origin, restore_state, restore_variables
from synth_flax.inference.evaluation import evaluate, metric_names
from synth_flax.inference.predictor import Predictor
from synth_flax.models.flops import training_flops
from synth_flax.models.networks import Variables
from synth_flax.models.parameters import count_parameters, map_parameters
from synth_flax.parallel.hosts import start_runtime
from synth_flax.parallel.mesh import MODES, build_mesh, local_rows
from synth_flax.pretrained.locate import open_model
from synth_flax.runs.checkpoints import Checkpoint
from synth_flax.runs.folder import RunFolder, claimed
from synth_flax.runs.saved import newest_whole
from synth_flax.tasks.evaluation_set import EvaluationSet
from synth_flax.tasks.task import Metrics
from synth_flax.training.loop import Loop, StopRequests
from synth_flax.training.step import TrainState, abstract_state, create_state, shardings
from synth_flax.transfer.weights import summarise

log = logging.getLogger(__name__)


def train(config: Config) -> Metrics:
    """Returns the scores of the last step."""
    start_runtime(config.parallel)
    return Trainer(config).run()


class Trainer:
    """Making one checks the config and prepares the data. Only `run` writes to the workdir."""

    def __init__(self, config: Config) -> None:
        self.config, self.stop = config, StopRequests()
        self.mesh = build_mesh(config.parallel)
        parts.check_mesh(config, self.mesh)
        check_table_memory(config, self.mesh, training=True)
        self.newest = checkpoint_to_resume(config)
        self.vocabulary = vocabulary = parts.vocabulary_for(config)

        self.origin = self.teacher = teacher = None
        if config.init_from and not self.newest:
            self.origin = Origin.for_run(open_model(config.init_from), config, vocabulary)
        if config.distill.teacher:
            self.teacher = Origin.for_teacher(config.distill.teacher, config, vocabulary)
            teacher = self.teacher.transfer.after
        sizes = vocabulary.tokenizer.size, len(vocabulary.labels)
        self.step = parts.build_step(config, *sizes, teacher)
        network, optimizer = self.step.network, self.step.optimizer
        self.abstract = abstract_state(network, optimizer, self.mesh, teacher)
        self._check_what_is_trained()
        self.mode = MODES[config.parallel.mode](self.step, self.mesh, shardings(self.abstract))
        self.predictor = Predictor(
            network, vocabulary.tokenizer, self.mesh, config.train.rows_at_once
        )

        sets = parts.training_sets(config, vocabulary)
        self.schedule = Schedule(
            tasks=[data.examples for data in sets],
            weights=parts.mixing_weights(config, sets),
            limits=config.limits,
            batch_size=config.train.batch_size,
            seed=config.seed,
            buckets=config.data.buckets,
            packing=config.data.packing,
        )
        self.evaluation_sets = parts.evaluation_sets(config, vocabulary)
        _check_scoring(config, self.evaluation_sets)
        record = model_record(config, vocabulary, self._lineage())
        self.folder = RunFolder(config, record | {"data": parts.data_record(sets)})

    def run(self) -> Metrics:
        workdir = self.config.workdir
        self.folder.check_data(self.newest)
        with claimed(workdir, self.newest):
            resumed, state = self._first_state()
            first = resumed.step if resumed else 0
            with self.folder.opened(resumed, state):
                if is_finished(resumed, self.config):
                    log.info(f"{workdir} is already at step {first}; raise train.steps to go on")
                    return self._evaluate(state, last=True)
                self._announce(first)
                with contextlib.closing(self._batches(resumed)) as batches:
                    return self._loop(batches).run(state, first)

    def _check_what_is_trained(self) -> None:
        optimizer, newest = self.step.optimizer, self.newest
        params = self.abstract.variables["params"]
        # A run that is already stacked keeps the optimizer state that it has.
        if not newest or newest.is_start or not saved_config(newest).model.scan:
            optimizer.check_stacks(params)
        optimizer.check_freeze(params)
        new = self.origin.transfer.new if self.origin else []
        idle = [path for path in new if path[0] == "params" and optimizer.is_frozen(path[1:])]
        if ("params", "head", "kernel") in idle:
            raise UserError(
                "the classifier's head is new, and cannot learn while frozen: keep head/* out of "
                "train.freeze, and in lora.also_train"
            )
        if idle:
            log.warning(f"new, yet frozen by train.freeze or lora.rank: {summarise(idle)}")

    def _loop(self, batches: Any) -> Loop:
        train, network = self.config.train, self.step.network
        flops = functools.cache(functools.partial(training_flops, network, train.batch_size))
        return Loop(train, self.folder, batches, self.mode.step, self._evaluate, flops, self.stop)

    def _lineage(self) -> dict[str, Any]:
        if self.newest:
            return self.newest.lineage
        return select(self.origin.saved.lineage, ["base_model"]) if self.origin else {}

    def _first_state(self) -> tuple[Checkpoint | None, TrainState]:
        resumed, seed = None, self.config.seed
        if self.newest:
            resumed, state = newest_whole(self.newest, self._restore)
        else:
            state = self._start(self.origin.variables(self.mesh, seed) if self.origin else None)
        teacher = self.teacher.variables(self.mesh, seed) if self.teacher else None
        return resumed, dataclasses.replace(state, teacher=teacher)

    def _restore(self, checkpoint: Checkpoint) -> TrainState:
        if checkpoint.is_start:
            return self._start(restore_variables(checkpoint, self.step.network, self.mesh))
        return restore_state(checkpoint, self.step.network, self.step.optimizer, self.mesh)

    def _start(self, variables: Variables | None) -> TrainState:
        step = self.step
        return create_state(step.network, step.optimizer, step.seed, self.abstract, variables)

    def _announce(self, first: int) -> None:
        params, is_frozen = self.abstract.variables["params"], self.step.optimizer.is_frozen
        if self.origin:
            for line in self.origin.transfer.report():
                log.info(f"{self.config.init_from}: {line}")
        total = count_parameters(params)
        frozen = count_parameters(map_parameters(lambda p, x: x if is_frozen(p) else None, params))
        trained = f" ({total - frozen:,} trained)" if frozen else ""
        devices = f"{self.mesh.size} × {jax.devices()[0].device_kind}"
        start = f"resuming from step {first}" if first else "starting"
        log.info(f"{total:,} parameters{trained} on {devices}; {start} in {self.config.workdir}")

    def _batches(self, resumed: Checkpoint | None) -> Any:
        size = self.config.train.batch_size
        put = functools.partial(self.mode.put_batch, batch_size=size)
        place = resumed.record.get("data_place") if resumed else None
        return load_batches(self.schedule, local_rows(self.mesh, size), place, put)

    def _evaluate(self, state: TrainState, last: bool) -> Metrics:
        # Generating is slow, so it waits for the end unless it picks the best checkpoint.
        config, variables = self.config, state.variables
        decode = config.decode if last or not config.train.best_is_a_loss else None
        if config.lora.rank:
            variables = jax.jit(config.lora.merged)(variables)
        sets, labels = self.evaluation_sets, self.vocabulary.labels
        return evaluate(self.predictor, variables, sets, labels, decode).metrics


def _check_scoring(config: Config, sets: Sequence[EvaluationSet]) -> None:
    for source, data in zip(parts.task_sources(config), sets, strict=True):
        if data.is_unlabelled:
            raise UserError(
                f"{source.eval or source.train}: the evaluation data of {data.task.name} "
                f"has no {data.task.target_field}"
            )
    if best := config.train.best_metric:
        require_known("metric in train.keep_best", best, metric_names(sets))
