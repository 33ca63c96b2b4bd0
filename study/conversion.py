"""Measures converted language models beside their teacher, and lays out the results."""

import gzip
import json
from collections.abc import Sequence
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
from synth_flax.figures import add_legend, line_styles, new_figure, save_figure, styled
from synth_flax.inference.probes import pass_keys
from synth_flax.parallel.mesh import global_batch

CONTEXT = 8192
TEACHER = "teacher"
# The keys and their questions take less than this many tokens.
PROMPTS, KEYS_IN_A_PROMPT, FRAME = 20, 5, 256
TASKS = {"local_arc_easy": "ARC-Easy", "local_lambada_openai": "LAMBADA", "local_piqa": "PIQA"}
RECOVERED = {"color": "black", "marker": "o", "linestyle": "none"}
PLOTTED = ("perplexity", "pass_keys", "pass_keys_standard_error")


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
    """Print the milliseconds of each model's decoding step, with the models taking turns."""
    synth_flax.tune_process()
    cases = {}
    for name, _, path in (each.partition("=") for each in models):
        model = synth_flax.load(path, [f"model.max_length={max(CONTEXT, cached + steps)}"])
        mesh, rows = model.predictor.mesh, [[Pair(NO_TOKENS, np.ones(2, int))]] * batch
        prompts = global_batch(mesh, collate(rows, Shape(0, 1)), batch)
        cases[name] = decoding_case(model.network, model.variables, prompts, cached, steps, mesh)
    timings = time_interleaved(cases, repeats)
    click.echo(json.dumps({name: 1000 * timings[name].median / steps for name in cases}))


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


def read(path: Path) -> Any:
    return json.loads(path.read_text("utf-8"))


def answers(path: Path) -> dict[str, np.ndarray]:
    """For each task, 100 for a row that was answered right, and otherwise 0."""
    rows = sorted(map(json.loads, path.read_text("utf-8").splitlines()), key=lambda r: r["doc_id"])
    tasks = sorted({row["task"] for row in rows})
    return {
        task: np.array([100 * row["acc"] for row in rows if row["task"] == task]) for task in tasks
    }


def mean_of(own: Sequence[np.ndarray], teachers: Sequence[np.ndarray]) -> str:
    """The mean over tasks, and how far it is from the teacher's, with the paired standard error."""
    mean = f"{np.mean([each.mean() for each in own]):.1f}"
    differences = [one - other for one, other in zip(own, teachers, strict=True)]
    if not any(map(np.any, differences)):
        return mean
    difference = np.mean([each.mean() for each in differences])
    variance = sum(each.var(ddof=1) / len(each) for each in differences)
    return f"{mean} ({difference:+.1f} ± {np.sqrt(variance) / len(differences):.1f})"


def perplexity_of(own: dict[str, Any], teachers: dict[str, Any]) -> str:
    value, ratio = own["perplexity"], own["perplexity"] / teachers["perplexity"]
    return f"{value:.2f}" + f" (×{ratio:.3f})" * (ratio != 1)


def cells(measure: str, own: Path, teachers: Path) -> dict[str, str]:
    """The rows of the table that come from one of a model's files."""
    if measure == "wikitext.json":
        return {"Perplexity on WikiText-2": perplexity_of(read(own), read(teachers))}
    if measure == "rows.jsonl":
        right, taught = answers(own), answers(teachers)
        tasks = {f"{TASKS[task]}, %": mean_of([right[task]], [taught[task]]) for task in taught}
        return tasks | {"Mean of the three, %": mean_of([*right.values()], [*taught.values()])}
    # Each prompt is one sample, as its keys are not independent.
    by_prompt = ([np.array(read(path)["by_row"])] for path in (own, teachers))
    return {f"Pass keys {read(own)['distance']:,} tokens back, %": mean_of(*by_prompt)}


@main.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("variants", nargs=-1, required=True)
@click.option("--measure", "measures", multiple=True, help="How the names of its files end.")
@click.option("--speeds", type=click.Path(exists=True, path_type=Path), help="From `speed`.")
def table(
    folder: Path, variants: tuple[str, ...], measures: tuple[str, ...], speeds: Path | None
) -> None:
    """Print the results that `make results-conversion` left in FOLDER."""
    reports = {name: read(folder / f"{name}.report.json") for name in variants}
    news = {TEACHER: reports[variants[0]]["before"]} | {x: reports[x]["after"] for x in variants}

    def column(name: str) -> dict[str, str]:
        own = news[name]
        found = f"{own['pass_keys']:.0f} ± {own['pass_keys_standard_error']:.0f}"
        rows = {
            "Perplexity on held-out news": perplexity_of(own, news[TEACHER]),
            f"Pass keys {own['pass_keys_distance']:,} tokens back in news, %": found,
        }
        for measure in measures:
            rows |= cells(measure, folder / f"{name}.{measure}", folder / f"{TEACHER}.{measure}")
        rows[f"Cache at {own['length']:,} tokens, MiB"] = f"{own['cache_bytes'] / 2**20:.0f}"
        if speeds:
            rows["Decoding step, ms"] = f"{read(speeds)[name]:.0f}"
        return rows

    columns = {name: column(name) for name in news}
    rows = [[row, *(each[row] for each in columns.values())] for row in columns[TEACHER]]
    click.echo(tabulate(rows, ["", *columns], "github", disable_numparse=True))


@main.command()
@click.argument("picture", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@styled()
def heads(picture: Path, files: tuple[Path, ...]) -> None:
    """Plot the reports in FILES against the share of heads that were converted, and print them."""
    reports = list(map(read, files))
    first, recovered = {0.0: reports[0]["before"]}, {}
    for report in reports:
        share = 100 * float(np.mean([row["converted"] for row in report["ranking"]["gates"]]))
        first[share] = report.get("unrecovered", report["after"])
        if "unrecovered" in report:
            recovered[share] = report["after"]
    lines = {"Before recovery": dict(sorted(first.items())), "After recovery": recovered}

    figure, ((perplexity, keys),) = new_figure(1, 2, sharex=True)
    marks, rows = [], []
    styles = *line_styles([reports[0]["ranking"]["variant"]]), RECOVERED
    for (name, points), style in zip(lines.items(), styles, strict=True):
        scores = [[point[key] for point in points.values()] for key in PLOTTED]
        marks += perplexity.plot(list(points), scores[0], **style)
        keys.errorbar(list(points), *scores[1:], **style)
        rows += [[name, *row] for row in zip(points, *scores, strict=True)]
    perplexity.set_ylabel("Perplexity on held-out news")
    keys.set(ylabel="Pass keys found (%)", ylim=(-3, 103))
    for axes in (perplexity, keys):
        axes.set(xlabel="Heads with no query-key product (%)", xticks=range(0, 101, 25))
        axes.grid()
    add_legend(figure, marks, lines)
    save_figure(figure, picture)
    click.echo(tabulate(rows, ["", "Heads, %", *PLOTTED], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
