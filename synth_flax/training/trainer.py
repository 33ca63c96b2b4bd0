"""Sets a run up, fresh or resumed, and trains it to its last step."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from tqdm import tqdm

from synth_flax.checkpoints.store import Checkpoint, require_checkpoint
from synth_flax.data.encoding import Shape
from synth_flax.data.loader import Schedule, load_batches
from synth_flax.errors import Stopped, UserError, require_known
from synth_flax.inference.evaluation import evaluate, metric_names
from synth_flax.inference.predictor import Predictor
from synth_flax.models.flops import training_flops
from synth_flax.models.parameters import count_parameters
from synth_flax.parallel.hosts import is_lead_host, start_runtime
from synth_flax.parallel.mesh import build_mesh, local_rows
from synth_flax.parallel.modes import MODES
from synth_flax.tasks.datasets import EvaluationSet
from synth_flax.tasks.task import Metrics
from synth_flax.training import experiment
from synth_flax.training import state as states
from synth_flax.training.config import Config
from synth_flax.training.configuring import differences, saved_config
from synth_flax.training.meter import Meter
from synth_flax.training.run_folder import RunFolder, checkpoint_to_resume
from synth_flax.training.stopping import StopRequests

log = logging.getLogger(__name__)


def train(config: Config) -> Metrics:
    """Returns the scores of the last step."""
    start_runtime(config.parallel)
    return Trainer(config).run()


class Trainer:
    """Making one checks the config and prepares the data. Only `run` writes to the workdir."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.mesh = build_mesh(config.parallel)
        experiment.check_mesh(config, self.mesh)
        self.resumed = checkpoint_to_resume(config)
        self.origin = self.resumed or _pretrained(config)
        self.vocabulary = vocabulary = experiment.vocabulary_for(config, self.origin)

        sets = experiment.training_sets(config, vocabulary)
        self.schedule = Schedule(
            tasks=[data.examples for data in sets],
            weights=experiment.mixing_weights(config, sets),
            limits=config.limits,
            batch_size=config.train.batch_size,
            seed=config.seed,
            buckets=config.data.buckets,
            packing=config.data.packing,
        )
        sources = experiment.task_sources(config)
        self.evaluation_sets = [
            source.evaluation_set(vocabulary, config.limits) for source in sources
        ]
        _check_scoring(config, self.evaluation_sets)
        self.folder = RunFolder(config, vocabulary, experiment.data_record(sets))

        self.step = experiment.build_step(config, vocabulary.tokenizer.size, len(vocabulary.labels))
        network, optimizer = self.step.network, self.step.optimizer
        self.abstract = states.abstract_state(network, optimizer, self.mesh)
        optimizer.check_freeze(self.abstract.variables["params"])
        self.mode = MODES[config.parallel.mode](
            self.step, self.mesh, states.shardings(self.abstract)
        )
        rows = config.train.batch_size // config.train.accumulation
        self.predictor = Predictor(network, vocabulary.tokenizer, self.mesh, rows)
        self._flops = functools.cache(
            functools.partial(training_flops, network, config.train.batch_size)
        )

    def run(self) -> Metrics:
        steps, first = self.config.train.steps, self.resumed.step if self.resumed else 0
        with self.folder.opened(self.resumed):
            state = self._first_state()
            if self.resumed and first >= steps:
                log.info(
                    f"{self.config.workdir} is already at step {first}; raise train.steps to go on"
                )
                return self._evaluate(state, last=True)
            verb = f"resuming from step {first}" if self.resumed else "starting"
            log.info(
                f"{count_parameters(state.variables['params']):,} parameters on "
                f"{self.mesh.size} × {jax.devices()[0].device_kind}; "
                f"{verb} in {self.config.workdir}"
            )
            with StopRequests() as stop, self._batches() as batches:
                return self._loop(state, first, batches, stop)

    def _loop(
        self, state: states.TrainState, first: int, batches: Any, stop: StopRequests
    ) -> Metrics:
        train, meter, scores = self.config.train, Meter(), {}
        progress = tqdm(
            total=train.steps,
            initial=first,
            unit="step",
            mininterval=0.5,
            disable=not is_lead_host(),
        )
        with progress, contextlib.ExitStack() as profiler:
            # A run of no steps still saves and scores its starting point.
            for step in range(first + 1, train.steps + 1) or [0]:
                if step:
                    batch = next(batches)
                    state, metrics = self.mode.step(state, batch)
                    meter.add(step, metrics, self._flops(*_shape(batch)))
                    progress.update()
                if step == first + 1:  # Compiling is neither timed nor traced.
                    jax.block_until_ready(state)
                    meter.restart_clock()
                    if train.profile_steps:
                        trace = jax.profiler.trace(os.fspath(self.folder.path / "tensorboard"))
                        profiler.enter_context(trace)
                elif step == first + 1 + train.profile_steps:
                    jax.block_until_ready(state)
                    profiler.close()

                last = step == train.steps
                stopping = stop.due(step - first) and not last
                scoring = last or step % train.eval_every == 0
                logging_due = scoring or step % train.log_every == 0
                saving = last or stopping or step % train.checkpoint_every == 0
                if not (logging_due or saving):
                    continue
                row = meter.read()
                progress.set_postfix_str(_summary(row), refresh=False)
                if scoring:
                    try:
                        scores = self._evaluate(state, last)
                    except Exception:  # Such as running out of memory, which must lose no training.
                        self.folder.log(step, row)
                        self.folder.save(step, state, batches.get_state())
                        raise
                    row |= {f"eval/{key}": value for key, value in scores.items()}
                    self.folder.save_if_best(step, state, scores)
                if logging_due:
                    self.folder.log(step, row)
                if saving:
                    self.folder.save(step, state, batches.get_state())
                if stopping:
                    raise Stopped(step, stop.signal_number)
                meter.restart_clock()
        return scores

    def _first_state(self) -> states.TrainState:
        network, optimizer = self.step.network, self.step.optimizer
        if self.resumed:
            return states.restore_state(self.resumed, network, optimizer, self.mesh)
        if self.origin:
            variables = states.restore_variables(self.origin, network, self.mesh)
            return states.state_from(variables, optimizer, self.abstract)
        return states.create_state(network, optimizer, self.config.seed, self.abstract)

    @contextlib.contextmanager
    def _batches(self) -> Iterator[Any]:
        size = self.config.train.batch_size
        put = functools.partial(self.mode.put_batch, batch_size=size)
        place = self.resumed.record["data_place"] if self.resumed else None
        with contextlib.closing(
            load_batches(self.schedule, local_rows(self.mesh, size), place, put)
        ) as batches:
            yield batches

    def _evaluate(self, state: states.TrainState, last: bool) -> Metrics:
        # Generating is slow, so it waits for the end unless it picks the best checkpoint.
        generating = last or not (self.config.train.keep_best or "loss").endswith(
            ("loss", "perplexity")
        )
        decode = self.config.decode if generating else None
        sets, labels = self.evaluation_sets, self.vocabulary.labels
        return evaluate(self.predictor, state.variables, sets, labels, decode).metrics


def _check_scoring(config: Config, sets: Sequence[EvaluationSet]) -> None:
    for data in sets:
        if data.is_unlabelled:
            raise UserError(
                f"the evaluation data of {data.task.name} has no {data.task.target_field}"
            )
    if best := config.train.keep_best:
        require_known("metric in train.keep_best", best.removeprefix("eval/"), metric_names(sets))


def _pretrained(config: Config) -> Checkpoint | None:
    if config.init_from is None:
        return None
    checkpoint = require_checkpoint(config.init_from)
    before = saved_config(checkpoint)
    changes = differences(before, config)
    if before.architecture is not config.architecture:
        changes.append(f"task '{config.task}' needs another kind of model than '{before.task}'")
    if changes:
        raise UserError(f"cannot start from {config.init_from}: {'; '.join(changes)}")
    return checkpoint


def _shape(batch: Any) -> Shape:
    return Shape(batch["source"].shape[-1] if "source" in batch else 0, batch["targets"].shape[-1])


def _summary(row: Metrics) -> str:
    forms = {"loss": "loss {:.3f}", "tokens_per_second": "{:,.0f} tokens/s", "mfu": "MFU {:.1f}%"}
    return ", ".join(
        form.format(row[f"train/{k}"]) for k, form in forms.items() if f"train/{k}" in row
    )
