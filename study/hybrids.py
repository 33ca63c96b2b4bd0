"""Trains `modern` and its hybrids on the texts that corpora.py wrote to FOLDER, and reports."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
from matplotlib.figure import Figure
from tabulate import tabulate

import synth_flax
from synth_flax.benchmark.sweep import Point, own_variant
from synth_flax.benchmark.timing import time_interleaved
from synth_flax.benchmark.train import TrainBenchmark
from synth_flax.figures import add_legend, label_of, line_styles, new_figure, save_figure, styled
from synth_flax.models.networks import Decoder
from synth_flax.models.shapes import cache_bytes
from synth_flax.parallel.mesh import build_mesh
from synth_flax.runtime.configuring import read_config
from synth_flax.storage import files
from synth_flax.storage.logs import read_log

BASELINE = "modern"
# Each model's local variant, and the feed-forward width that gives it the baseline's parameters.
MODELS = {BASELINE: 344, "local_gated": 342, "local_dot_product": 344, "local_random": 392}
# No run sees any of its text twice.
STEPS = {"python": 1000, "news": 600}
TITLES = {"python": "Python source", "news": "News"}
SEEDS = (0, 1)
LENGTH, TOKENS_A_STEP, CACHE_LENGTH = 512, 2048, 8192
SEARCH_STEPS, FIRST_RATE, LEAST_GAIN = 250, 0.012, 0.005
# The baseline takes the last of these, and a hybrid the first that is enough to match it.
RACE_LENGTH, RACE_STEPS = 2048, (300, 450, 600)


@dataclasses.dataclass(frozen=True)
class Run:
    model: str
    rate: float
    text: str = "python"
    seed: int = 0
    steps: int = STEPS["python"]
    length: int = LENGTH

    @property
    def attention(self) -> str:
        layers = [] if self.model == BASELINE else 3 * [self.model]
        return ",".join([*layers, "dot_product"])

    @property
    def keys(self) -> list[str]:
        return [
            f"model.attention={self.attention}",
            f"model.feed_forward_width={MODELS[self.model]}",
            f"model.max_length={self.length}",
            f"train.batch_size={TOKENS_A_STEP // self.length}",
            f"train.steps={self.steps}",
            f"train.eval_every={self.steps}",
            f"optimizer.learning_rate={self.rate}",
            f"seed={self.seed}",
        ]

    def workdir(self, folder: Path) -> Path:
        return folder / "-".join(map(str, dataclasses.astuple(self)))

    def loss(self, folder: Path) -> float:
        """The held-out loss. The run is trained, or resumed, unless it has finished."""
        workdir, text = self.workdir(folder), folder / self.text
        if not held_out_losses(workdir):
            data = [f"data.train={text}.train.jsonl", f"data.eval={text}.eval.jsonl"]
            synth_flax.train("hybrid", [*data, *self.keys, f"workdir={workdir}"])
        return held_out_losses(workdir)[-1]


def held_out_losses(workdir: Path) -> list[float]:
    rows = read_log(files.absolute(workdir)) if workdir.exists() else []
    return [float(row["eval/loss"]) for row in rows if "eval/loss" in row]


def best_rate(folder: Path, model: str) -> float:
    """Doubles or halves the rate for as long as that improves a short run."""

    def loss(rate: float) -> float:
        return Run(model, rate, steps=SEARCH_STEPS).loss(folder)

    rate = FIRST_RATE
    for factor in (2, 0.5):
        while loss(rate * factor) < loss(rate) - LEAST_GAIN:
            rate *= factor
    return rate


def tuned(folder: Path, model: str, **fields: Any) -> Run:
    return Run(model, best_rate(folder, model), **fields)


def race(folder: Path, model: str) -> list[Run]:
    """The baseline's run at the long length, and the hybrid's until one is as good."""
    runs = [tuned(folder, BASELINE, steps=RACE_STEPS[-1], length=RACE_LENGTH)]
    # A run's loss falls most as its rate cools down, so each number of steps is a run of its own.
    for steps in RACE_STEPS:
        runs.append(tuned(folder, model, steps=steps, length=RACE_LENGTH))
        if runs[-1].loss(folder) <= runs[0].loss(folder):
            break
    return runs


class Cost(NamedTuple):
    parameters: int
    cache_bytes: int
    step_seconds: float


def costs(length: int) -> dict[str, Cost]:
    """The models take turns at the trainer's step, so that a machine's drift falls on all alike."""
    point, entries, caches = Point(TOKENS_A_STEP // length, length, "float32"), {}, {}
    for model in MODELS:
        config = read_config("hybrid", Run(model, FIRST_RATE, length=length).keys)
        mesh, vocab = build_mesh(config.parallel), config.tokenizer.vocab_size
        benchmark = TrainBenchmark([own_variant(config)], [], mesh, config, vocab, steps=1)
        (entries[model],) = benchmark.entries(point).values()
        caches[model] = cache_bytes(Decoder(config.model, vocab), CACHE_LENGTH)
    timings = time_interleaved({model: entry.case for model, entry in entries.items()}, repeats=15)
    return {
        model: Cost(int(entry.facts["parameters"]), caches[model], timings[model].median)
        for model, entry in entries.items()
    }


# For each model and text, the loss of each seed.
Losses = Mapping[str, Mapping[str, list[float]]]


@styled()
def draw(losses: Losses, cost: Mapping[str, Cost]) -> Figure:
    figure, (panels,) = new_figure(1, len(STEPS), sharex=True)
    variants = {model: Run(model, FIRST_RATE).attention for model in MODELS}
    first_layers = [layers.partition(",")[0] for layers in variants.values()]
    for axes, text in zip(panels, STEPS, strict=True):
        marks = []
        for model, style in zip(MODELS, line_styles(first_layers), strict=True):
            seeds, time = losses[model][text], 1000 * cost[model].step_seconds
            style |= {"linestyle": "none", "markersize": 7}
            marks.append(axes.errorbar(time, np.mean(seeds), np.ptp(seeds) / 2, **style))
        axes.set(title=TITLES[text], xlabel=f"Training step at length {LENGTH} (ms)")
        axes.margins(0.15)
        axes.grid()
    panels[0].set_ylabel("Held-out loss (nats per token)")
    shares = {model: cost[model].cache_bytes / cost[BASELINE].cache_bytes for model in MODELS}
    labels = [f"{label_of(variants[model])}, cache {shares[model]:.2f}" for model in MODELS]
    add_legend(figure, marks, labels)
    return figure


def echo_table(rows: list[dict[str, Any]]) -> None:
    click.echo(tabulate(rows, "keys", "github", disable_numparse=True) + "\n")


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    synth_flax.tune_process()

    def by_seed(model: str, text: str) -> list[float]:
        runs = (tuned(folder, model, text=text, seed=seed, steps=STEPS[text]) for seed in SEEDS)
        return [run.loss(folder) for run in runs]

    losses = {model: {text: by_seed(model, text) for text in STEPS} for model in MODELS}
    hybrids = [model for model in MODELS if model != BASELINE]
    raced = race(folder, min(hybrids, key=lambda model: np.mean([*losses[model].values()])))
    short, long = costs(LENGTH), costs(RACE_LENGTH)
    save_figure(draw(losses, short), folder / "choosing")

    def summary(model: str) -> dict[str, Any]:
        return {
            "Model": model,
            "Rate": best_rate(folder, model),
            **{TITLES[text]: "{:.3f}, {:.3f}".format(*losses[model][text]) for text in STEPS},
            "Parameters": f"{short[model].parameters:,}",
            "Cache, KiB": f"{short[model].cache_bytes / 1024:,.0f}",
            f"Step at {LENGTH}, ms": f"{1000 * short[model].step_seconds:.0f}",
            f"Step at {RACE_LENGTH}, ms": f"{1000 * long[model].step_seconds:.0f}",
        }

    def lap(run: Run) -> dict[str, Any]:
        return {
            "Model": run.model,
            "Steps": run.steps,
            "Loss": f"{run.loss(folder):.3f}",
            "Seconds": f"{run.steps * long[run.model].step_seconds:.0f}",
        }

    echo_table(list(map(summary, MODELS)))
    echo_table(list(map(lap, raced)))


if __name__ == "__main__":
    main()
