"""Pictures: a comparison's curves, maps and histograms of attention, and mixtures' weights."""

import dataclasses
import functools
import io
import math
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import matplotlib
import numpy as np
from etils import epath
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from synth_flax import files
from synth_flax.analysis.results import Result, group_seeds, headline_scores
from synth_flax.inference.attention_maps import AttentionMap

DEFAULT_FONT = "DejaVu Sans"
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A dollar sign in a user's text is not TeX.
    "text.usetex": False,
    "font.family": DEFAULT_FONT,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
}
styled = functools.partial(matplotlib.rc_context, STYLE)
Against = Literal["steps", "time"]
MOST_PANELS = 3
AXIS_LABELS: dict[Against, str] = {"steps": "steps", "time": "seconds of training"}
MOST_TOKENS_DRAWN = 48
LONGEST_LABEL = 14
EDGES = np.linspace(0, 1, 51)


def line_style(number: int) -> dict[str, Any]:
    return {"color": f"C{number % 10}", "linestyle": ("-", "--", ":", "-.")[number // 10 % 4]}


def legible(text: str) -> str:
    """Spells out each character that would be drawn as a box or as nothing."""
    glyphs = _glyphs()
    return "".join(
        character
        if ord(character) in glyphs and unicodedata.category(character)[0] != "C"
        else character.encode("unicode_escape").decode()
        for character in text
    )


def add_legend(figure: Figure, handles: Sequence[Any], labels: Iterable[str], **more: Any) -> None:
    names = [legible(label) for label in labels]
    # About fourteen characters to the inch, with room for each one's line.
    columns = int(14 * figure.get_figwidth()) // (max(map(len, names), default=0) + 8)
    columns = max(min(columns, len(names)), 1)
    figure.set_figheight(figure.get_figheight() + 0.22 * -(-len(names) // columns))
    figure.legend(handles, names, loc="outside lower center", ncols=columns, frameon=False, **more)


def save(figure: Figure, path: epath.Path) -> None:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=110)
    files.write_whole(path, png.getvalue())


@functools.cache
def _glyphs() -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont(DEFAULT_FONT)).get_charmap())


def draw_curves(results: Sequence[Result], against: Against) -> Figure:
    """A line for each group's mean, in a band from its best seed to its worst."""
    groups = [group for group in group_seeds(results) if group.finished]
    scores = [name for name in headline_scores(results) if not name.endswith("perplexity")]
    scores = scores[:MOST_PANELS]
    figure = Figure((max(4.5 * len(scores), 8), 4.2))
    lines = {}
    for axes, score in zip(figure.subplots(1, len(scores), squeeze=False)[0], scores, strict=True):
        for number, group in enumerate(groups):
            line = _draw_group(axes, group.finished, score, against, line_style(number))
            lines[", ".join(group.setting.values()) or "all seeds"] = line
        axes.set(xlabel=AXIS_LABELS[against], ylabel=f"held-out {legible(score)}")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=against == "steps"))
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
    add_legend(figure, list(lines.values()), lines, title=legible(", ".join(groups[0].setting)))
    return figure


def _draw_group(
    axes: Axes, runs: Sequence[Result], score: str, against: Against, style: dict[str, Any]
) -> Any:
    curves = [run.curve(f"eval/{score}") for run in runs]
    steps = sorted(set.intersection(*map(set, curves)))
    values = np.array([[curve[step] for step in steps] for curve in curves])
    x = np.array(steps) * (1 if against == "steps" else _seconds_per_step(runs))
    axes.fill_between(x, values.min(0), values.max(0), color=style["color"], alpha=0.15, lw=0)
    return axes.plot(x, values.mean(0), marker="o", markersize=3, linewidth=1.2, **style)[0]


def _seconds_per_step(runs: Sequence[Result]) -> float:
    """The first step is never timed, so this is NaN for runs of one step."""
    figures = [run.figures for run in runs]
    return float(np.mean([own.get("seconds", np.nan) / max(own["steps"], 1) for own in figures]))


@dataclasses.dataclass
class Histogram:
    """The weights of one layer, over all heads and every pair that is not hidden."""

    counts: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(len(EDGES) - 1))
    total: float = 0.0
    squares: float = 0.0

    def add(
        self, weights_HxLxL: np.ndarray, causal: bool, window: float = math.inf, sinks: int = 0
    ) -> None:
        queries, keys = np.indices(weights_HxLxL.shape[1:])
        seen = (abs(queries - keys) < window) | (keys < sinks)
        weights = np.minimum(weights_HxLxL[:, np.tril(seen) if causal else seen], 1, dtype=float)
        self.counts += np.histogram(weights, EDGES)[0]
        self.total += weights.sum()
        self.squares += np.square(weights).sum()

    @property
    def shares(self) -> np.ndarray:
        return self.counts / self.counts.sum()

    @property
    def deviation(self) -> float:
        count = self.counts.sum()
        return math.sqrt(max(self.squares / count - (self.total / count) ** 2, 0))


def draw_map(title: str, attention: AttentionMap) -> Figure:
    """A panel for each head. Colours follow the square root, or small weights would not show."""
    count = min(len(attention.tokens), MOST_TOKENS_DRAWN)
    labels = [_label(token) for token in attention.tokens[:count]]
    longest = max(map(len, labels))
    side = max(0.105 * count, 1.6) + 0.06 * longest + 0.5
    figure, panels = _grid(len(attention.weights), (side, side + 0.1), most_columns=4)
    for head, axes in enumerate(panels):
        weights = attention.weights[head, :count, :count]
        image = axes.imshow(weights, "Blues", norm=PowerNorm(0.5, 0, 1), interpolation="nearest")
        axes.set_xticks(range(count), labels, rotation=90 if longest > 2 else 0)
        axes.set_yticks(range(count), labels)
        axes.tick_params(length=0, labelsize=7)
        axes.set_title(f"head {head}")
    figure.colorbar(image, ax=panels, shrink=0.5, aspect=30, ticks=[0, 0.01, 0.1, 0.25, 0.5, 1])
    cut = f", first {count} of {len(attention.tokens)} tokens" * (count < len(attention.tokens))
    figure.suptitle(f"{legible(title)}{cut}\nA row shows what its token attends to", wrap=True)
    return figure


def draw_histograms(models: Mapping[str, Mapping[str, Histogram]]) -> Figure:
    """A panel for each layer, with the models overlaid."""
    layers = list(dict.fromkeys(layer for own in models.values() for layer in own))
    layers.sort(key=lambda layer: not layer.startswith("encoder"))
    encoders = sum(layer.startswith("encoder") for layer in layers)
    # Where they fit, the encoder's layers get one row and the decoder's the next.
    figure, panels = _grid(len(layers), (3.2, 2.5), most_columns=min(encoders or 4, 6))
    lines = {}
    for axes, layer in zip(panels, layers, strict=True):
        for number, (name, own) in enumerate(models.items()):
            if layer in own:
                lines[name] = axes.stairs(own[layer].shares, EDGES, **line_style(number))
        axes.set(title=layer, yscale="log", xlabel="attention weight", xlim=(0, 1))
        axes.sharey(panels[0])
        # The default labels are TeX, which is turned off for the sake of users' text.
        axes.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
        axes.grid(alpha=0.3)
    figure.supylabel("share of weights", fontsize="medium")
    add_legend(figure, list(lines.values()), lines)
    return figure


def draw_mixtures(models: Mapping[str, Mapping[str, Mapping[str, float]]]) -> Figure:
    """A panel for each model, with a bar for each layer that its parts divide."""
    names = {part for own in models.values() for parts in own.values() for part in parts}
    colours = {name: f"C{number}" for number, name in enumerate(sorted(names))}
    height = 0.9 + 0.3 * max(map(len, models.values()))
    figure, panels = _grid(len(models), (7, height), most_columns=1)
    bars = {}
    for axes, (name, own) in zip(panels, models.items(), strict=True):
        for layer, parts in own.items():
            starts = np.cumsum([0, *parts.values()])
            for start, (part, weight) in zip(starts, parts.items(), strict=False):
                bars[part] = axes.barh(layer, weight, left=start, color=colours[part])
                axes.bar_label(bars[part], fmt="%.2f", label_type="center", color="white")
        axes.set(title=legible(name), xlim=(0, 1), xlabel="learned weight")
        axes.invert_yaxis()
    add_legend(figure, list(bars.values()), bars)
    return figure


def _grid(count: int, size: tuple[float, float], most_columns: int) -> tuple[Figure, list[Axes]]:
    columns = min(count, most_columns)
    rows = -(-count // columns)
    figure = Figure((max(columns * size[0] + 0.8, 6), rows * size[1] + 0.5))
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(count)]


def _label(token: str) -> str:
    label = legible(token).replace(" ", "·")
    return label if len(label) <= LONGEST_LABEL else label[: LONGEST_LABEL - 1] + "…"
