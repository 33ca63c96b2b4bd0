"""`convert`: saves the student as step 0 of a run, which the ordinary trainer then resumes."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from synth_flax.config.run import Config
from synth_flax.conversion.costs import compare_costs
from synth_flax.conversion.destination import Choice, Destination, read_request
from synth_flax.conversion.quality import Scorer, warn_of_lost_keys
from synth_flax.conversion.ranking import Ranking
from synth_flax.conversion.request import Request
from synth_flax.conversion.surgery import Surgery
from synth_flax.errors import UserError
from synth_flax.inference.framing import with_first_token
from synth_flax.layers.layer_groups import unstack_layers
from synth_flax.models.networks import Network, Variables
from synth_flax.models.parameters import LayerAddress
from synth_flax.parallel.agreement import failing_together, gather, on_lead_host, require_same
from synth_flax.pretrained.locate import open_model
from synth_flax.runtime.data import Data, digest_of_tokens
from synth_flax.runtime.devices import checked_mesh
from synth_flax.runtime.kernel_check import with_checked_kernel
from synth_flax.runtime.process import join_hosts
from synth_flax.runtime.restoring import digest_of_model, restore_variables, saved_vocabulary
from synth_flax.storage import files
from synth_flax.storage.checkpoints import checksum
from synth_flax.storage.exports import write_json
from synth_flax.storage.folder import SCORES
from synth_flax.storage.formats import read_json
from synth_flax.storage.saved import Damaged, SavedModel, newest_whole
from synth_flax.tasks.evaluation_set import EvaluationSet
from synth_flax.tasks.task import Metrics
from synth_flax.training.plan import make_plan
from synth_flax.training.run import check_data, prepare_run
from synth_flax.training.start import Origin, Start
from synth_flax.training.trainer import train_run

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Converted:
    """`before` is of the teacher, and `after` of the student.

    `unrecovered` has the student's scores before its recovery, if it had one. There is a `ranking`
    if heads or layers had to be chosen.
    """

    layers: list[LayerAddress]
    before: Metrics
    after: Metrics
    ranking: Ranking | None = None
    unrecovered: Metrics = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Conversion:
    """A request that has been checked. `scored` is empty if there is no evaluation data."""

    request: Request
    mesh: Mesh
    teacher: Origin
    data: Data
    scored: Sequence[EvaluationSet]


def convert(model: str, out: str, overrides: Iterable[str], overwrite: bool = False) -> Converted:
    job, (units, ranking, config) = begin(model, out, overrides, overwrite)
    tokenizer, labels = job.data.vocabulary
    tokenizer = with_first_token(tokenizer, job.teacher.saved)
    teacher = job.teacher.transfer.after
    student = teacher.clone(config=config.model)
    context = teacher.config.length("decoder")
    scorer = Scorer(config, context, job.mesh, tokenizer, labels, job.scored)

    saved = _unrecovered(scorer, student, out) if config.train.steps or open_model(out).step else {}
    unrecovered = saved.get("unrecovered", {})
    scored = train_run(prepare_run(config, data=job.data)) if config.train.steps else None
    last, variables = _newest(out, student, job.mesh)
    after = scorer(student, variables, scored)
    # The teacher is read again, so that no second copy of it was held during the recovery.
    taught = job.teacher.variables(job.mesh, config.seed)
    before = scorer(teacher, taught)
    saved |= {"model": digest_of_model(last), "before": before, "after": after}
    on_lead_host(lambda: write_json(files.absolute(out) / SCORES, saved))
    warn_of_lost_keys(unrecovered, after)

    log.info("timing the teacher and the student")
    costs = compare_costs([(teacher, taught), (student, variables)], job.request, job.mesh)
    layers = list(dict.fromkeys(unit.layer for unit in units))
    return Converted(layers, before | costs[0], after | costs[1], ranking, unrecovered)


def begin(
    model: str, out: str, overrides: Iterable[str], overwrite: bool = False
) -> tuple[Conversion, Choice]:
    """Saves the student in OUT, unless it is there already. It neither recovers nor reports."""
    saved = open_model(model)
    if files.is_within(saved.path, files.absolute(out)):
        raise UserError(f"{out} holds the model to convert; choose another folder")
    job = _checked(saved, model, read_request(saved, model, out, list(overrides), overwrite))
    return job, _begun(job, model, overwrite)


def _checked(saved: SavedModel, model: str, request: Request) -> Conversion:
    """Reads the evaluation data, and writes nothing."""
    out, work = request.config.workdir, request.options.work_folder
    if work and files.is_within(files.absolute(work), files.absolute(out)):
        raise UserError(f"convert.work_folder must be outside {out}, which holds only the run")
    join_hosts(request.config.parallel)
    with failing_together():
        if work and (folder := files.absolute(work)).exists() and not folder.is_dir():
            raise UserError(f"convert.work_folder must be a folder, and {work} is a file")
        widest = request.with_units(request.candidates())
        mesh = checked_mesh(widest, training=widest.train.steps > 0)
        config = with_checked_kernel(request.config)
        request = dataclasses.replace(request, config=config)
        vocabulary = saved_vocabulary(saved)
        tokenizer = vocabulary.tokenizer.with_options(
            special_tokens=config.tokenizer.special_tokens
        )
        data = Data(config, vocabulary._replace(tokenizer=tokenizer))
        teacher = Origin.for_teacher(model, config, data.vocabulary)
        Origin.for_run(saved, widest, data.vocabulary)  # Refuses keys that the weights do not fit.
        try:
            scored = data.evaluation
        except UserError as error:
            if config.train.steps or request.names_data:
                raise
            # The model has no data of its own, or that data is on another machine.
            log.warning(f"quality is not measured: {error}")
            scored = []
        if jax.process_count() > 1:
            options = dataclasses.asdict(request.options) | {"work_folder": None}
            facts: dict[str, Any] = {f"convert.{key}": value for key, value in options.items()}
            facts["the digest of MODEL"] = digest_of_model(saved)
            facts["the digest of data.eval"] = list(map(digest_of_tokens, scored))
            require_same(facts)
    return Conversion(request, mesh, teacher, data, scored)


def _begun(job: Conversion, model: str, overwrite: bool) -> Choice:
    """Fits the layers, chooses among them and saves the student, unless OUT already holds it."""
    request, mesh, data, teacher = job.request, job.mesh, job.data, job.teacher
    variables = unstack_layers(teacher.variables(mesh, request.config.seed))

    def checksum_for(student: Config) -> int:
        """The teacher's checksum, with its weights for each position sized for another student."""
        resized = Origin.for_teacher(model, student, data.vocabulary)
        return checksum(resized.variables(mesh, student.seed))

    destination = Destination(request, data, checksum(variables), checksum_for, overwrite)
    if begun := destination.begun():
        log.info(f"{destination.path} already holds this conversion, so it goes on from there")
        return begun

    _warn_of_little_gain(request)
    for key, reason in request.idle_keys().items():
        log.warning(f"{key} has no effect, as {reason}")
    surgery = Surgery(
        request, data, teacher.transfer.after, variables, mesh, destination.remembered
    )
    units, ranking = surgery.choose()
    choice = Choice(units, ranking, request.with_units(units))
    origin = Origin.for_run(teacher.saved, choice.config, data.vocabulary)
    if choice.config.train.steps:  # A recovery that would be refused must not replace a run.
        with failing_together():
            tokenizer, labels = data.vocabulary
            make_plan(choice.config, mesh, tokenizer.size, len(labels), Start(origin=origin))
            check_data(choice.config, data)
    destination.save_start(choice, surgery.student(units), origin, surgery.read_text)
    log.info(f"the student's first weights are saved in {destination.path}")
    return choice


def _warn_of_little_gain(request: Request) -> None:
    config = request.config
    if not request.candidates() and config.train.steps and request.trains_attention_only:
        log.warning("no layer changes, so the recovery trains every weight")
    if config.model.max_length <= request.least_window:
        log.warning(
            f"model.max_length {config.model.max_length} fits within model.window "
            f"{request.least_window}, so nothing here shows what the window loses or saves"
        )


def _newest(out: str, student: Network, mesh: Mesh) -> tuple[SavedModel, Variables]:
    return newest_whole(open_model(out), lambda saved: restore_variables(saved, student, mesh))


def _unrecovered(scorer: Scorer, student: Network, out: str) -> dict[str, Any]:
    """The student's scores before recovery, with a digest of what they were measured on.

    They are saved at once, as the recovery may delete step 0 and then be interrupted.
    """
    path, digests = files.absolute(out) / SCORES, list(map(digest_of_tokens, scorer.sets))
    if open_model(out).step == 0:
        scores = scorer(student, _newest(out, student, scorer.mesh)[1])
        on_lead_host(lambda: write_json(path, {"unrecovered": scores, "data": digests}))

    def read() -> dict[str, Any]:
        with contextlib.suppress(Damaged):
            if path.exists() and (saved := read_json(path)).get("data") == digests:
                return {"unrecovered": saved["unrecovered"], "data": digests}
        log.warning("the scores before recovery are left out, as none were saved for this data")
        return {}

    return gather(on_lead_host(read) or {})[0]
