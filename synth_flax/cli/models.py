"""`convert`, `export`, `compare` and `inspect`: the commands that make and study models."""

import dataclasses
import json
import logging
import re
from typing import Any

import click

from synth_flax.cli.command import Command, echo, json_option, overrides_argument

log = logging.getLogger(__name__)
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace what OUT holds.")


@click.command(cls=Command)
@click.argument("model")
@click.argument("out")
@overrides_argument
@overwrite_option
@json_option
def convert(
    model: str, out: str, overrides: tuple[str, ...], overwrite: bool, as_json: bool
) -> None:
    """Change MODEL's attention to model.attention=VARIANT, and train it to recover, in the run OUT.

    convert.cache_share=0.51 converts the heads that matter least, until that share of the cache is
    left. Run it again to resume. train.steps=0 skips the recovery.
    """
    from synth_flax import api
    from synth_flax.conversion.report import map_of_gates, table_of_scores
    from synth_flax.storage.trackers import finite

    done = api.convert(model, _folder(out), overrides, overwrite=overwrite)
    names = list(map(str, done.layers))
    if as_json:
        report = {"layers": names, "before": finite(done.before), "after": finite(done.after)}
        unrecovered = {"unrecovered": finite(done.unrecovered)} if done.unrecovered else {}
        ranking = {"ranking": dataclasses.asdict(done.ranking)} if done.ranking else {}
        echo(json.dumps(report | unrecovered | ranking))
        return
    if done.ranking:
        echo(map_of_gates(done.ranking) + "\n")
    else:
        echo(f"converted layers: {', '.join(names) or 'none'}")
    echo(table_of_scores(done.before, done.unrecovered, done.after))


@click.command(cls=Command)
@click.argument("model")
@click.argument("out")
@overrides_argument
@overwrite_option
@click.option(
    "--format",
    type=click.Choice(["synth_flax", "transformers"]),
    default="synth_flax",
    show_default=True,
    help="The library that is to open OUT.",
)
def export(model: str, out: str, overrides: tuple[str, ...], **options: Any) -> None:
    """Write MODEL to the folder OUT as safetensors, with its config, tokenizer and a model card."""
    from synth_flax import api

    api.export(model, _folder(out), overrides, **options)
    log.info(f"exported to {out}")


def _folder(out: str) -> str:
    if out.partition("=")[0].startswith(("model.", "data.", "train.", "convert.")) and "=" in out:
        raise click.UsageError(f"the folder OUT must come before {out}")
    return out


@click.command(cls=Command)
@click.argument("config")
@overrides_argument
@click.option(
    "--over",
    "axes",
    multiple=True,
    required=True,
    metavar="KEY=A,B",
    help="A key and its values; may be repeated. Brackets keep a list together: a,[a,b].",
)
def compare(config: str, overrides: tuple[str, ...], axes: tuple[str, ...]) -> None:
    """Train CONFIG with every combination of values, and write tables and plots to workdir.

    Run it again to resume. It goes on past a run that fails, and then exits with status 1.
    """
    from synth_flax import api
    from synth_flax.analysis.results import FAILED, to_markdown

    results = api.compare(config, overrides, over=axes)
    echo(to_markdown(results), newline=False)
    if failed := sum(result.status == FAILED for result in results):
        raise click.ClickException(f"{failed} of {len(results)} runs failed")


@click.command(cls=Command)
@click.argument("arguments", nargs=-1, required=True, metavar="MODEL... [KEY=VALUE]...")
@click.option("--output", required=True, metavar="DIR", help="The folder for the pictures.")
@click.option("--text", "sources", multiple=True, help="A text; may be repeated.")
@click.option("--target", "targets", multiple=True, help="What the decoder reads, for each --text.")
@click.option("--input", "file", metavar="FILE", help="Texts, one a line or a row.")
@click.option(
    "--examples",
    type=click.IntRange(1),
    default=32,
    show_default=True,
    help="How many to read from FILE or from the evaluation data.",
)
def inspect(
    arguments: tuple[str, ...],
    output: str,
    sources: tuple[str, ...],
    targets: tuple[str, ...],
    file: str | None,
    examples: int,
) -> None:
    """Draw each MODEL's attention on the first text, and histograms of its weights on all texts.

    Without text, a model reads its evaluation data.
    """
    from synth_flax.analysis import inspecting
    from synth_flax.pretrained.locate import may_exist

    # The runs of a comparison have = in their names too.
    overrides = [each for each in arguments if re.match(r"[\w.]+=", each) and not may_exist(each)]
    models = [each for each in arguments if each not in overrides]
    if not models:
        raise click.UsageError(f"give a MODEL; there is none at {arguments[0]}")
    if (sources and file) or (targets and not sources):
        raise click.UsageError("give either --text, with any --target, or --input")
    texts = inspecting.Texts(sources, targets, file, examples)
    echo(inspecting.to_table(inspecting.inspect(models, overrides, texts, output)))
