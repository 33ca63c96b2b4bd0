"""Measures converted language models beside their teacher, and lays the results out as a table."""

import gzip
import json
from pathlib import Path
from typing import Any

import click
import numpy as np
from tabulate import tabulate

import synth_flax
from synth_flax.benchmark.decode import decoding_case
from synth_flax.benchmark.timing import time_interleaved
from synth_flax.data.batching import collate
from synth_flax.data.encoding import NO_TOKENS, Pair, Shape
from synth_flax.inference.probes import pass_keys
from synth_flax.models.shapes import cache_bytes
from synth_flax.parallel.mesh import global_batch

CACHE_LENGTH = 8192
TEACHER = "teacher"
DISTANCES = (2000, 6000)
# The keys and their questions take less than this many tokens.
PROMPTS, KEYS_IN_A_PROMPT, FRAME = 20, 5, 256


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("models", nargs=-1, required=True, metavar="NAME=MODEL...")
@click.option("--batch", default=8, show_default=True)
@click.option("--cached", default=4096, show_default=True)
@click.option("--steps", default=32, show_default=True)
@click.option("--repeats", default=3, show_default=True)
def speed(models: tuple[str, ...], batch: int, cached: int, steps: int, repeats: int) -> None:
    """Print each model's cache, and the time of a decoding step, with the models taking turns."""
    synth_flax.tune_process()
    cases, caches = {}, {}
    for name, _, path in (each.partition("=") for each in models):
        model = synth_flax.load(path, [f"model.max_length={max(CACHE_LENGTH, cached + steps)}"])
        mesh, rows = model.predictor.mesh, [[Pair(NO_TOKENS, np.ones(2, int))]] * batch
        prompts = global_batch(mesh, collate(rows, Shape(0, 1)), batch)
        cases[name] = decoding_case(model.network, model.variables, prompts, cached, steps, mesh)
        caches[name] = cache_bytes(model.network, CACHE_LENGTH)
    results = {
        name: {"step_ms": 1000 * timing.median / steps, "cache_bytes": caches[name]}
        for name, timing in time_interleaved(cases, repeats).items()
    }
    click.echo(json.dumps(results))


@main.command()
@click.argument("name")
@click.argument("text", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("distance", type=int)
def keys(name: str, text: Path, distance: int) -> None:
    """Print `probe`'s pass keys, without its loss by position, which would double the time."""
    synth_flax.tune_process()
    model = synth_flax.load(name, [f"model.max_length={distance + FRAME}", "train.batch_size=1"])
    (filler,) = model.tokenizer.encode([gzip.decompress(text.read_bytes()).decode()])
    (found,) = pass_keys(model, filler, PROMPTS, KEYS_IN_A_PROMPT, 0, [distance])
    click.echo(json.dumps(found))


def answers(path: Path) -> dict[str, np.ndarray]:
    """For each task, whether each row was answered right."""
    rows = sorted(map(json.loads, path.read_text("utf-8").splitlines()), key=lambda r: r["doc_id"])
    tasks = sorted({row["task"] for row in rows})
    return {task: np.array([row["acc"] for row in rows if row["task"] == task]) for task in tasks}


def paired(own: dict[str, np.ndarray], teachers: dict[str, np.ndarray]) -> str:
    """The difference of the means over tasks, with its standard error from each row's own."""
    differences = [100 * (own[task] - teachers[task]) for task in teachers]
    mean = np.mean([each.mean() for each in differences])
    variance = sum(each.var(ddof=1) / len(each) for each in differences)
    return f"{mean:+.1f} ± {np.sqrt(variance) / len(differences):.1f}"


@main.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("variants", nargs=-1, required=True)
def table(folder: Path, variants: tuple[str, ...]) -> None:
    """Print the results that `make results-conversion` left in FOLDER."""

    def read(name: str) -> Any:
        return json.loads((folder / f"{name}.json").read_text("utf-8"))

    speeds, taught = read("speed"), answers(folder / f"{TEACHER}.rows.jsonl")

    def keys_found(name: str, distance: int) -> dict[str, str]:
        """Each prompt is one sample, as its keys are not independent."""
        own, teachers = (
            {"keys": np.array(read(f"{each}.keys_{distance}")["by_row"]) / 100}
            for each in (name, TEACHER)
        )
        difference = "" if name == TEACHER else f" ({paired(own, teachers)})"
        return {f"Pass keys {distance:,} back, %": f"{100 * own['keys'].mean():.0f}{difference}"}

    def column(name: str) -> dict[str, str]:
        report = read(f"{variants[0]}.report")["before"]
        report = report if name == TEACHER else read(f"{name}.report")["after"]
        right = answers(folder / f"{name}.rows.jsonl")
        return {
            "Perplexity on held-out news": f"{report['perplexity']:.2f}",
            "Perplexity on WikiText-2": f"{read(f'{name}.wikitext')['perplexity']:.2f}",
            **{row: cell for far in DISTANCES for row, cell in keys_found(name, far).items()},
            **{f"{task}, %": f"{100 * each.mean():.1f}" for task, each in right.items()},
            "Their mean, %": f"{100 * np.mean([each.mean() for each in right.values()]):.1f}",
            "Mean, less the teacher's": "" if name == TEACHER else paired(right, taught),
            "Cache, MiB": f"{speeds[name]['cache_bytes'] / 2**20:.1f}",
            "Decoding step, ms": f"{speeds[name]['step_ms']:.0f}",
        }

    columns = {name: column(name) for name in (TEACHER, *variants)}
    rows = [[measure, *(each[measure] for each in columns.values())] for measure in column(TEACHER)]
    click.echo(tabulate(rows, ["", *columns], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
