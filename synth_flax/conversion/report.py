"""What `convert` shows its user: a table of scores, and a map of the heads."""

import csv
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath
from tabulate import tabulate

from synth_flax import figures
from synth_flax.conversion.ranking import Ranking, Row
from synth_flax.rounding import significant
from synth_flax.tasks.task import Metrics


def table_of_scores(before: Metrics, unrecovered: Metrics, after: Metrics) -> str:
    columns = {"before": before, "unrecovered": unrecovered, "after": after}
    columns = {name: scores for name, scores in columns.items() if scores}
    repeated = ["tokens_per_second"] if "prefill_tokens_per_second" in after else []
    keys = [key for key in after if key not in ("bleu_signature", *repeated)]
    rows = [[key, *(_shown(each.get(key, "")) for each in columns.values())] for key in keys]
    return _table(rows, ["", *columns])


def map_of_gates(ranking: Ranking) -> str:
    """A line for each layer, with a column for each of its heads."""
    layers = _by_layer(ranking)
    rows = [
        [name, *(f"{'*' * row['converted']}{row['gate']:.2f}" for row in own)]
        for name, own in layers.items()
    ]
    heads = [f"head {head}" for head in range(max(map(len, layers.values())))]
    count = sum(row["converted"] for row in ranking.gates)
    text = (
        f"the gates; * marks the {count} of {len(ranking.gates)} that became {ranking.variant}:\n"
    )
    text += _table(rows, ["layer", *(heads if _has_heads(ranking) else ["gate"])])
    if not ranking.curve:
        return text
    curve = _table([list(map(_shown, row.values())) for row in ranking.curve], [*ranking.curve[0]])
    return f"{text}\n\nthe layers with the lowest gates together, before recovery:\n{curve}"


def _by_layer(ranking: Ranking) -> dict[str, list[Row]]:
    layers: dict[str, list[Row]] = {}
    for row in ranking.gates:
        layers.setdefault(row["layer"], []).append(row)
    return layers


def _has_heads(ranking: Ranking) -> bool:
    return any(row["head"] is not None for row in ranking.gates)


def _table(rows: Sequence[Sequence[str]], headings: Sequence[str]) -> str:
    sides = ["left", *["right"] * (len(headings) - 1)]
    return tabulate(rows, headings, "plain", disable_numparse=True, colalign=sides)


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return significant(value, 3)
    return f"{value:,}" if isinstance(value, int) else str(value)


def write_ranking(ranking: Ranking, folder: epath.Path) -> None:
    for name, rows in {"gates.csv": ranking.gates, "curve.csv": ranking.curve}.items():
        if rows:
            text = io.StringIO()
            writer = csv.DictWriter(text, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
            (folder / name).write_bytes(text.getvalue().encode())
    figures.save_figure(_plot(ranking), folder / "gates.png")


@figures.styled()
def _plot(ranking: Ranking) -> Any:
    layers = _by_layer(ranking)
    heads = max(map(len, layers.values()))
    gates, converted = (
        np.array([np.resize([row[key] for row in own], heads) for own in layers.values()]).T
        for key in ("gate", "converted")
    )
    figure, ((axis,),) = figures.new_figure(panel=(6.8, 1.2 + min(0.2 * heads, 4)))
    cells = axis.imshow(gates, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    figure.colorbar(cells, ax=axis, label="Gate", aspect=10)
    colour = figures.colour_of(ranking.variant)
    marks = axis.scatter(*np.nonzero(converted)[::-1], s=20, color=colour, edgecolors="black")

    sides, numbers = zip(*(name.split(":") for name in layers), strict=True)
    has_two_sides = len(set(sides)) > 1
    places = range(0, len(layers), -(-len(layers) // 16))
    axis.set_xticks(places, [sides[place][0] * has_two_sides + numbers[place] for place in places])
    axis.set_xlabel("Layer" + " (e: encoder, d: decoder)" * has_two_sides)
    axis.set_yticks(range(0, heads * _has_heads(ranking), -(-heads // 8)))
    axis.set_ylabel("Key-value head" * _has_heads(ranking))
    figures.add_legend(figure, [marks], [f"Converted to {figures.label_of(ranking.variant)}"])
    return figure
