"""What a run starts from: a checkpoint, another model's weights or nothing, and any teacher."""

import dataclasses
from typing import Any, get_args

import jax
from jax.sharding import Mesh

from synth_flax.config.keys import differences, keys_of
from synth_flax.config.resolving import carried_over
from synth_flax.config.run import Config
from synth_flax.data.tokenizers.building import build_tokenizer
from synth_flax.errors import UserError
from synth_flax.layers.config import Side
from synth_flax.layers.layer_groups import regroup_layers
from synth_flax.models.networks import Variables
from synth_flax.models.shapes import initial_variables
from synth_flax.pretrained.locate import open_model
from synth_flax.roles import Role
from synth_flax.runtime.data import new_vocabulary
from synth_flax.runtime.records import changes_since, flat_record, inherited_lineage, saved_config
from synth_flax.runtime.restoring import (
    abstract_variables,
    rearranged,
    restore_variables,
    saved_network,
    saved_vocabulary,
    shardings,
)
from synth_flax.storage.checkpoints import Checkpoint, latest_checkpoint
from synth_flax.storage.saved import SavedModel, newest_whole
from synth_flax.tasks.datasets import Vocabulary
from synth_flax.training.schedule import has_cooled
from synth_flax.transfer.weights import Transfer


@dataclasses.dataclass(frozen=True)
class Origin:
    """A saved model, and the transfer of its weights to the network that is wanted."""

    saved: SavedModel
    transfer: Transfer

    @classmethod
    def for_run(cls, saved: SavedModel, config: Config, vocabulary: Vocabulary) -> "Origin":
        network = config.network(vocabulary.tokenizer.size, len(vocabulary.labels))
        try:
            before = carried_over(saved_config(saved), config.task)
            old, new = keys_of(before), keys_of(config)
            if changes := differences(old, new, Role.SHAPE, ignored=["tokenizer.path"]):
                raise UserError("; ".join(changes))
            if (path := config.tokenizer.path) not in (None, before.tokenizer.path):
                named = build_tokenizer(config.tokenizer, tuple, vocabulary.tokenizer.sentinels)
                if not named.has_same_ids(vocabulary.tokenizer):
                    raise UserError(f"its tokenizer is not the one in tokenizer.path, {path}")
            new_head = saved_vocabulary(saved).labels != vocabulary.labels
            return cls(saved, Transfer(saved_network(saved), network, new_head))
        except UserError as error:
            raise UserError(f"cannot start from {config.init_from}: {error}") from error

    @classmethod
    def for_teacher(cls, name: str, student: Config, vocabulary: Vocabulary) -> "Origin":
        """The teacher takes the student's lengths, number types and kernel."""
        saved = open_model(name)
        own, before = saved_vocabulary(saved), saved_network(saved)
        network = student.network(vocabulary.tokenizer.size, len(vocabulary.labels))
        kind, teacher_kind = (
            (type(net), net.vocab_size, words.labels)
            for net, words in [(network, vocabulary), (before, own)]
        )
        if kind != teacher_kind or not own.tokenizer.has_same_ids(vocabulary.tokenizer):
            raise UserError(
                f"distill.teacher {name} must be the student's kind of model, "
                "with the same tokenizer and labels"
            )
        config, wanted = before.config, student.model
        source, target = (min(config.length(side), wanted.length(side)) for side in get_args(Side))
        if any(config.length(side) != wanted.length(side) for side in before.sides):
            config = config.with_options_fixed(before.sides)
        config = dataclasses.replace(config, context_length=source, target_context_length=target)
        keys = ("max_length", "max_target_length", "dtype", "precision", "kernel", "scan")
        config = dataclasses.replace(config, **{key: getattr(wanted, key) for key in keys})
        return cls(saved, Transfer(before, before.clone(config=config)))

    @property
    def lineage(self) -> dict[str, Any]:
        """The lineage of a run that starts from this model."""
        untrained = ["/".join(path[1:]) for path in self.transfer.untrained if path[0] == "params"]
        return inherited_lineage(self.saved) | {"new_weights": untrained}

    def variables(self, mesh: Mesh, seed: int) -> Variables:
        _, variables = newest_whole(
            self.saved, lambda saved: restore_variables(saved, self.transfer.before, mesh)
        )
        transfer, wanted = self.transfer, abstract_variables(self.transfer.after, mesh)
        if transfer.changes_nothing:
            return rearranged(variables, wanted)

        def build(old: Variables) -> Variables:
            return regroup_layers(transfer(old, initial_variables(transfer.after, seed)), wanted)

        return jax.jit(build, out_shardings=shardings(wanted))(variables)


@dataclasses.dataclass(frozen=True)
class Start:
    """A run resumes `checkpoint`, or else takes the weights of `origin`, or else draws its own.

    `newest` is the workdir's last checkpoint, which is `checkpoint` unless a key names another.
    """

    newest: Checkpoint | None = None
    checkpoint: Checkpoint | None = None
    origin: Origin | None = None
    teacher: Origin | None = None

    @property
    def lineage(self) -> dict[str, Any]:
        source = self.checkpoint or self.origin
        return source.lineage if source else {}

    @property
    def trained(self) -> Checkpoint | None:
        """The checkpoint, unless it holds only the first weights that `convert` made."""
        return self.checkpoint if self.checkpoint and not self.checkpoint.is_start else None


FROM_SCRATCH = Start()


def vocabulary_for(config: Config) -> Vocabulary:
    """A run that has begun keeps its own. A new one inherits it, or builds it from its data."""
    if own := latest_checkpoint(config.workdir) or _branch_point(config):
        return saved_vocabulary(own)
    inherited = saved_vocabulary(open_model(config.init_from)) if config.init_from else None
    return new_vocabulary(config, inherited)


def find_start(config: Config, has_new_optimizer: bool = False) -> tuple[Start, Vocabulary]:
    newest = latest_checkpoint(config.workdir)
    if newest:
        _require_same_run(newest, config)
    checkpoint = _checkpoint_to_resume(newest, config, has_new_optimizer) or _branch_point(config)
    vocabulary, origin, teacher = vocabulary_for(config), None, None
    if config.init_from and not checkpoint:
        origin = Origin.for_run(open_model(config.init_from), config, vocabulary)
    if config.distill.teacher:
        teacher = Origin.for_teacher(config.distill.teacher, config, vocabulary)
    return Start(newest, checkpoint, origin, teacher), vocabulary


def _require_same_run(newest: Checkpoint, config: Config) -> None:
    changes, branch = changes_since(newest, config), flat_record(config)["train.branch_from"]
    if branch not in (None, saved_config(newest).train.branch_from):
        changes.append(f"it is not a branch of {branch}")
    if changes:
        raise UserError(
            f"cannot resume {config.workdir}: {'; '.join(changes)}. Set another workdir"
        )


def _checkpoint_to_resume(
    newest: Checkpoint | None, config: Config, has_new_optimizer: bool
) -> Checkpoint | None:
    """The newest, unless `train.resume_from` asks for an earlier one."""
    step, workdir = config.train.resume_from, config.workdir
    if step is None or (newest and _has_gone_back(newest, config) and not has_new_optimizer):
        return newest
    found = latest_checkpoint(workdir, before=step + 1)
    if step and (found is None or found.step != step):
        advice = f"the one before it is at step {found.step}" if found else "0 starts over"
        raise UserError(f"train.resume_from: {workdir} has no checkpoint at step {step}; {advice}")
    if newest and found is None and not config.train.branch_from:
        if "conversion" in newest.lineage:
            raise UserError(
                f"{workdir} no longer has its converted weights; convert into another folder"
            )
        if (origin := saved_config(newest).init_from) and not config.init_from:
            raise UserError(f"to start {workdir} over, set init_from={origin} again")
    return found and dataclasses.replace(found, is_named=True)


def _has_gone_back(newest: Checkpoint, config: Config) -> bool:
    """Whether this same command saved the checkpoint. A restart must not go back a second time."""
    before, now = saved_config(newest), config.train
    needs_new_cooldown = has_cooled(newest) and before.train.steps != now.steps
    is_repeated = before.train.resume_from == now.resume_from
    return is_repeated and before.optimizer == config.optimizer and not needs_new_cooldown


def _branch_point(config: Config) -> Checkpoint | None:
    """Another run's checkpoint, which a new workdir resumes as if it were its own."""
    if not (name := config.train.branch_from):
        return None
    saved = open_model(name)
    if not isinstance(saved, Checkpoint) or "data_place" not in saved.record:
        raise UserError(
            f"train.branch_from: {name} has no optimizer state; name one of a run's "
            "checkpoints/STEP, or take only the weights with init_from"
        )
    changes = changes_since(saved, config)
    if saved.step >= (steps := config.train.steps):
        changes.append(f"it is at step {saved.step}, and train.steps is only {steps}")
    if changes:
        raise UserError(f"cannot branch from {name}: {'; '.join(changes)}")
    # Early stopping counts anew, so that a run that has stopped early can be cooled down.
    return dataclasses.replace(saved, record=saved.record | {"plateau": {}}, is_named=True)
