"""`evaluate` and `generate`: the commands that take a trained model."""

import json

import click

from synth_flax.cli.command import (
    Command,
    json_option,
    overrides_argument,
    print_results,
    task_file_option,
)


@click.command(cls=Command)
@click.argument("model")
@overrides_argument
@json_option
@click.option("--predictions", metavar="FILE", help="Write the predictions here, as JSON lines.")
@task_file_option
def evaluate(
    model: str, overrides: tuple[str, ...], as_json: bool, predictions: str | None
) -> None:
    """Score MODEL (a run, an export or hf:NAME) on its evaluation data or on data.eval=SOURCE."""
    from synth_flax import files, load
    from synth_flax.parallel.hosts import is_lead_host

    trained = load(model, overrides)
    if predictions is None:
        print_results(trained.evaluate(), as_json)
        return
    metrics, rows = trained.evaluate_with_predictions()
    print_results(metrics, as_json)
    if is_lead_host():
        path = files.absolute(predictions)
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        files.write_whole(path, "".join(lines).encode())


@click.command(cls=Command)
@click.argument("model")
@overrides_argument
@click.option("--prompt", "prompts", multiple=True, help="A prompt; may be repeated.")
@click.option("--input", "input_file", metavar="FILE", help="Prompts, one a line or a row.")
@json_option
@task_file_option
def generate(
    model: str,
    overrides: tuple[str, ...],
    prompts: tuple[str, ...],
    input_file: str | None,
    as_json: bool,
) -> None:
    """Continue, translate, summarise or label text with MODEL (a run, an export or hf:NAME)."""
    from synth_flax import load
    from synth_flax.experiment.parts import task_sources
    from synth_flax.parallel.hosts import is_lead_host
    from synth_flax.tasks.reading import read_prompts

    if bool(prompts) == bool(input_file):
        raise click.UsageError("give either --prompt or --input")
    trained = load(model, overrides)
    texts = list(prompts)
    if input_file:
        texts = read_prompts(input_file, task_sources(trained.config)[0].task)
    outputs = trained.generate(texts)
    if not is_lead_host():
        return
    for prompt, output in zip(texts, outputs, strict=True):
        if as_json:
            click.echo(json.dumps({"prompt": prompt, "output": output}, ensure_ascii=False))
        elif "encoder" in trained.network.sides:
            click.echo(" ".join(output.splitlines()))  # Line n answers prompt n.
        else:
            click.echo(prompt + output)
