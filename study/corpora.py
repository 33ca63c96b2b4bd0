"""Writes the two texts of the study of hybrids to FOLDER: news, and Python's own library."""

import csv
import gzip
import json
import sysconfig
import tokenize
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

# Tests, installed packages, and folders of generated tables.
LEFT_OUT = {"test", "tests", "idle_test", "site-packages", "encodings", "pydoc_data"}


def table(path: Path, **dialect: Any) -> list[list[str]]:
    with gzip.open(path, "rt", encoding="utf-8", newline="") as file:
        return list(csv.reader(file, **dialect))


def news(data: Path) -> tuple[list[str], list[str]]:
    """Only whole articles are held out, as AG News's items are a sentence or two."""
    articles = [row[0] for row in table(data / "cnn_dailymail/validation_1000.csv.gz")[1:]]
    items = [f"{title}\n{text}" for _, title, text in table(data / "ag_news/test.csv.gz")]
    sample = table(data / "ag_news/train_sample.tsv.gz", delimiter="\t", quoting=csv.QUOTE_NONE)
    training, held_out = hold_out(articles, one_in=10)
    return training + items + [text for text, _ in sample], held_out


def python_library() -> tuple[list[str], list[str]]:
    root, sources = Path(sysconfig.get_path("stdlib")), []
    for path in sorted(root.rglob("*.py")):
        if not LEFT_OUT & set(path.relative_to(root).parts):
            with tokenize.open(path) as file:
                sources.append(file.read())
    return hold_out([source for source in sources if source.strip()], one_in=20)


def hold_out(documents: list[str], one_in: int) -> tuple[list[str], list[str]]:
    return [text for at, text in enumerate(documents) if at % one_in], documents[::one_in]


def write(path: Path, documents: Sequence[str]) -> None:
    order = np.random.default_rng(0).permutation(len(documents))
    path.write_text("".join(json.dumps({"text": documents[at]}) + "\n" for at in order), "utf-8")


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def main(data: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, (training, held_out) in {"news": news(data), "python": python_library()}.items():
        write(folder / f"{name}.train.jsonl", training)
        write(folder / f"{name}.eval.jsonl", held_out)


if __name__ == "__main__":
    main()
