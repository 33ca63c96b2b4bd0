"""A run that is ready to train: its plan, where it starts, and its data, all checked."""

import dataclasses
import logging
from typing import Any

import jax
import optax

from synth_flax.config.run import Config
from synth_flax.data.loader import Schedule
from synth_flax.data.sources.tfds import TFDS_PREFIX, prepare_tfds
from synth_flax.errors import UserError, require_known
from synth_flax.inference.evaluation import evaluate, metric_names
from synth_flax.inference.predictor import Predictor
from synth_flax.parallel.agreement import digest_of_json, failing_together, require_same
from synth_flax.parallel.mesh import MODES, MeshMode, PmapMode
from synth_flax.runtime.data import Data, digest_of_tokens, task_sources
from synth_flax.runtime.devices import checked_mesh
from synth_flax.runtime.kernel_check import with_checked_kernel
from synth_flax.runtime.process import join_hosts
from synth_flax.runtime.records import model_record, saved_config
from synth_flax.runtime.restoring import digest_of_model, shardings
from synth_flax.tasks.datasets import continues
from synth_flax.tasks.task import Metrics
from synth_flax.training.optimizer import Optimizer
from synth_flax.training.plan import Plan, make_plan
from synth_flax.training.start import Start, find_start, vocabulary_for
from synth_flax.training.step import TrainState
from synth_flax.training.stopping import is_a_loss

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Run:
    """`schedule` decides which examples make up each batch, and `mode` takes the steps.

    `record` goes into each checkpoint. It has the kernel that `config` asks for, whereas the plan
    has one that passed its check.
    """

    config: Config
    plan: Plan
    start: Start
    data: Data
    record: dict[str, Any]
    schedule: Schedule
    mode: MeshMode | PmapMode
    predictor: Predictor

    def evaluate(self, state: TrainState, last: bool) -> Metrics:
        # Generating is slow, so it waits for the end unless it picks the best checkpoint.
        config, variables = self.config, state.variables
        decode = config.decode if last or not is_a_loss(config.train.metric) else None
        if config.lora.rank:
            variables = jax.jit(config.lora.merged)(variables)
        sets, labels = self.data.evaluation, self.data.vocabulary.labels
        return evaluate(self.predictor, variables, sets, labels, decode).metrics


def prepare_run(
    config: Config, optimizer: optax.GradientTransformation | None = None, data: Data | None = None
) -> Run:
    """Makes every check, and writes nothing to the workdir. `data` may already be open."""
    join_hosts(config.parallel)
    with failing_together():
        mesh, checked = checked_mesh(config, training=True), with_checked_kernel(config)
        start, vocabulary = find_start(checked)
        tokenizer, labels = vocabulary
        if data is None or data.vocabulary.tokenizer.to_json() != tokenizer.to_json():
            data = Data(config, vocabulary)
        if config.model.lacks_length_ratio:
            ratio = start.checkpoint and saved_config(start.checkpoint).model.length_ratio
            ratio = ratio or data.length_ratio()
            log.info(f"model.length_ratio={ratio}: the data's source tokens for each target token")
            config, checked = (each.with_model(length_ratio=ratio) for each in (config, checked))

        plan = make_plan(checked, mesh, tokenizer.size, len(labels), start, optimizer)
        if start.newest and start.newest.record.get("custom_optimizer") != plan.custom:
            # Only the plan can tell that a custom optimizer has changed, which renews resume_from.
            start, _ = find_start(checked, has_new_optimizer=True)
        check_data(config, data)
        _require_resumable(config, plan, start, data)
        record = model_record(config, vocabulary, start.lineage) | _training_record(plan, data)
        if jax.process_count() > 1:
            require_same(_digests(start, data, record))

        schedule = Schedule(
            tasks=data.examples(config),
            weights=data.mixing_weights,
            limits=config.limits,
            batch_size=config.train.batch_size,
            seed=config.seed,
            buckets=config.data.buckets,
            packing=config.data.packing,
            weighted=config.data.retrieval_share > 0,
        )
    mode = MODES[config.parallel.mode](plan.step, mesh, shardings(plan.abstract))
    predictor = Predictor(plan.network, tokenizer, mesh, config.train.rows_at_once)
    return Run(config, plan, start, data, record, schedule, mode, predictor)


def prepare_data(config: Config) -> None:
    """Builds any missing TFDS data sets, and fills the token cache."""
    for source in task_sources(config):
        for name in (source.train, source.eval):
            if name and name.startswith(TFDS_PREFIX):
                prepare_tfds(name)
    data = Data(config, vocabulary_for(config))
    _ = data.training, data.evaluation


def check_data(config: Config, data: Data) -> None:
    """Opens both splits, and refuses evaluation data that cannot give the needed scores."""
    _ = data.training
    for source, each in zip(task_sources(config), data.evaluation, strict=True):
        if each.is_unlabelled:
            raise UserError(
                f"{source.eval or source.train}: the evaluation data of {each.task.name} "
                f"has no {each.task.target_field}"
            )
    if config.train.keep_best:
        names = metric_names(data.evaluation)
        require_known("metric in train.keep_best", config.train.metric, names)


def _require_resumable(config: Config, plan: Plan, start: Start, data: Data) -> None:
    if start.trained is None:
        return
    record, run = start.trained.record, config.workdir if start.newest else start.trained.path
    if not continues(record["data"], data.training):
        raise UserError(
            f"cannot resume {run}: its training data has changed, or the part that is held out "
            "when data.eval is not set. Put it back, or fine-tune with init_from in another workdir"
        )
    if plan.custom and plan.custom["state"] != record["custom_optimizer"]["state"]:
        raise UserError(
            f"cannot resume {run}: this optimizer keeps another kind of state than the one that "
            "the run was trained with. Pass that one, or set another workdir"
        )


def _training_record(plan: Plan, data: Data) -> dict[str, Any]:
    record = {"data": data.record, "packed_documents": data.packs_documents}
    if isinstance(optimizer := plan.step.optimizer, Optimizer):
        return record | {"phases": list(optimizer.phases)}
    return record | {"custom_optimizer": plan.custom}


def _digests(start: Start, data: Data, record: dict[str, Any]) -> dict[str, Any]:
    """What this host has read, in a form that can be compared with the other hosts'."""
    origin, teacher = (
        each and digest_of_model(each.saved) for each in (start.origin, start.teacher)
    )
    return {
        "the digest of data.train": digest_of_json(record["data"]),
        "the digest of data.eval": list(map(digest_of_tokens, data.evaluation)),
        "the digest of the tokenizer": digest_of_json(record["tokenizer"]),
        "the list of labels": record["labels"],
        "the checkpoint to resume in workdir": start.checkpoint and start.checkpoint.step,
        "the digest of train.branch_from": start.trained and digest_of_model(start.trained),
        "the digest of init_from": origin,
        "the digest of distill.teacher": teacher,
        "the digest of the optimizer": record.get("custom_optimizer"),
    }
