"""`benchmark`: timing under jit."""

import json
from typing import Any

import click
from tabulate import tabulate

from synth_flax.cli.command import Command, json_option

POSITIVE = click.IntRange(min=1)


@click.group()
def benchmark() -> None:
    """Time compiled code on this machine."""


@benchmark.command(cls=Command, context_settings={"show_default": True})
@click.option("--variants", help="Names with commas between them.  [default: all]")
@click.option("--batch", default=16, type=POSITIVE)
@click.option("--length", default=512, type=POSITIVE)
@click.option("--width", default=512, type=POSITIVE)
@click.option("--heads", default=8, type=POSITIVE)
@click.option("--causal/--no-causal", default=True)
@click.option("--padded/--no-padded", default=True, help="Rows from half to full length.")
@click.option("--dtype", default="float32", type=click.Choice(["float32", "bfloat16"]))
@click.option("--kernel", default="auto", help="As model.kernel.")
@click.option("--repeats", default=7, type=POSITIVE)
@json_option
def layer(variants: str | None, repeats: int, as_json: bool, **settings: Any) -> None:
    """One attention layer, forward and backward, in turns with Flax's attention."""
    import jax

    from synth_flax.benchmark.layer import LayerBenchmark
    from synth_flax.synthesizers.registry import VARIANTS

    rows = LayerBenchmark(**settings).run(
        variants.split(",") if variants else list(VARIANTS), repeats
    )
    setup = {"device": jax.devices()[0].device_kind, "jax": jax.__version__, **settings}
    if as_json:
        click.echo(json.dumps({**setup, "results": rows}))
    else:
        click.echo(", ".join(f"{key} {value}" for key, value in setup.items()))
        click.echo(tabulate(rows, "keys", floatfmt=("", ".1f", ".1f", ".1f", ".2f", ".0f", ".1f")))
