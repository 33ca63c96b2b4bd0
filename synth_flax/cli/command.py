"""What every subcommand shares: logging, errors as one line, and printing results."""

import logging
import runpy
import sys
from typing import Any

import click
from tabulate import tabulate

from synth_flax.errors import Stopped, UserError


class Command(click.Command):
    """Results go to standard output; progress and errors to standard error."""

    def invoke(self, ctx: click.Context) -> Any:
        from synth_flax.parallel.hosts import is_lead_host

        logger, handler = logging.getLogger("synth_flax"), logging.StreamHandler(sys.stderr)
        logger.handlers, logger.propagate = [handler], False
        handler.addFilter(lambda _: is_lead_host())
        logger.setLevel(logging.INFO)
        try:
            for path in ctx.params.pop("task_files", ()):
                runpy.run_path(path)
            return super().invoke(ctx)
        except (UserError, OSError) as error:
            raise click.ClickException(str(error)) from error
        except Stopped as stop:
            click.echo(stop, err=True)
            ctx.exit(stop.exit_code)


overrides_argument = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
task_file_option = click.option(
    "--task-file",
    "task_files",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False),
    help="Run this Python file first, to register tasks of your own.",
)


def config_and_overrides(config: str, overrides: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    """Where CONFIG is left to its default, click takes the first override for it."""
    if "=" not in config or config.endswith((".yaml", ".yml")):
        return config, overrides
    return str(click.get_current_context().command.params[0].default), (config, *overrides)


def print_results(results: dict[str, Any], as_json: bool = False) -> None:
    from synth_flax.parallel.hosts import is_lead_host
    from synth_flax.runs.logs import to_json

    if is_lead_host():
        rows = [(key, show(value)) for key, value in results.items()]
        table = tabulate(rows, tablefmt="plain", disable_numparse=True)
        click.echo(to_json(results) if as_json else table)


def show(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.4f}"
    return f"{value:,}" if type(value) is int else str(value)
