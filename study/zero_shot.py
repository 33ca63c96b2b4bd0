"""Zero-shot scores from local JSON lines: writes lm-eval's task files, and compares back ends."""

import gzip
import json
from pathlib import Path

import click
import numpy as np
import yaml
from tabulate import tabulate


def metric(name: str, aggregation: str = "mean") -> dict[str, object]:
    return {"metric": name, "aggregation": aggregation, "higher_is_better": name != "perplexity"}


# The files' continuations and choices lack their leading space.
LAST_WORD = {
    "output_type": "loglikelihood",
    "doc_to_text": "{{context}}",
    "doc_to_target": "{{' ' + continuation}}",
    "metric_list": [metric("acc"), metric("perplexity", "perplexity")],
}
MULTIPLE_CHOICE = {
    "output_type": "multiple_choice",
    "doc_to_text": "{{query | trim}}\nAnswer:",
    "doc_to_choice": "choices",
    "doc_to_target": "gold",
    "metric_list": [metric("acc"), metric("acc_norm")],
}


def read_rows(path: Path) -> list[dict]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def log_likelihoods(rows: list[dict]) -> list[np.ndarray]:
    """For each row, that of each choice. lm-eval's own command writes the numbers as text."""
    return [np.array([float(answer[0]) for answer in row["filtered_resps"]]) for row in rows]


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
def write(data: Path, out: Path) -> None:
    """Write a task `local_NAME` to OUT for each NAME.jsonl or NAME.jsonl.gz in DATA.

    A row has `context` and `continuation`, or `query`, `choices` and the number of the `gold` one.
    """
    out.mkdir(parents=True, exist_ok=True)
    for path in sorted([*data.glob("*.jsonl"), *data.glob("*.jsonl.gz")]):
        name = f"local_{path.name.partition('.jsonl')[0]}"
        source = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(path.resolve())}},
            "test_split": "test",
        }
        form = MULTIPLE_CHOICE if "choices" in read_rows(path)[0] else LAST_WORD
        (out / f"{name}.yaml").write_text(yaml.safe_dump(source | form, sort_keys=False), "utf-8")
        click.echo(name)


@main.command()
@click.argument("ours", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("theirs", type=click.Path(exists=True, file_okay=False, path_type=Path))
def agree(ours: Path, theirs: Path) -> None:
    """Compare OURS, from `harness --predictions`, with THEIRS, a folder of lm-eval's samples."""
    rows, table = read_rows(ours), []
    for task in dict.fromkeys(row["task"] for row in rows):
        own = [row for row in rows if row["task"] == task]
        by_id = {row["doc_id"]: row for row in read_rows(max(theirs.rglob(f"samples_{task}_*")))}
        other = [by_id[row["doc_id"]] for row in own]
        both = list(zip(log_likelihoods(own), log_likelihoods(other), strict=True))
        same = sum(
            a.argmax() == b.argmax() and row["acc"] == peer["acc"]
            for (a, b), row, peer in zip(both, own, other, strict=True)
        )
        table.append((task, len(own), same, max(np.abs(a - b).max() for a, b in both)))
    click.echo(tabulate(table, ["task", "rows", "same answer", "largest difference"], "plain"))


if __name__ == "__main__":
    main()
