"""What all figures share: their style, each variant's name and colour, and their files.

Draw under `styled`, as a decorator or a `with`, since Matplotlib reads its settings as it goes.
"""

import collections
import contextlib
import functools
import io
import itertools
import textwrap
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from etils import epath
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from synth_flax.storage import files

FONT = "DejaVu Sans"
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A dollar sign in a user's text is not TeX.
    "font.sans-serif": [FONT, "Verdana", "Arial"],  # An SVG's viewer may lack the first.
    "font.size": 9,
    "figure.titlesize": "medium",
    "figure.labelsize": "medium",
    "axes.titlesize": "medium",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.linewidth": 0.6,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "grid.color": "0.9",
    "grid.linewidth": 0.6,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.title_fontsize": 8,
    "legend.handlelength": 3,
    "pdf.fonttype": 42,  # TrueType. Publishers refuse the default, Type 3.
    "svg.fonttype": "none",
    "svg.hashsalt": "synth_flax",  # Otherwise ids are random.
}
# Each format's metadata, which leaves the date out.
FORMATS: dict[str, dict[str, None]] = {
    "png": {},
    "pdf": {"CreationDate": None},
    "svg": {"Date": None},
}
DOTS_AN_INCH, FEWEST_DOTS_AN_INCH, LONGEST_SIDE_IN_DOTS = 200, 100, 3000


class Look(NamedTuple):
    label: str
    colour: str
    marker: str


# The six variants that are used most have Okabe and Ito's colours for colour-blind readers, and the
# next four have Tol's. Peers are grey.
LOOKS = {
    "dot_product": Look("Dot Product", "#0072B2", "o"),
    "random": Look("Random", "#E69F00", "s"),
    "dense": Look("Dense", "#009E73", "^"),
    "local_dot_product": Look("Local Dot Product", "#56B4E9", "h"),
    "local_random": Look("Local Random", "#D55E00", "D"),
    "local_dense": Look("Local Dense", "#CC79A7", "v"),
    "local_gated": Look("Local Gated", "#117733", "*"),
    "fixed_random": Look("Fixed Random", "#882255", "P"),
    "factorized_random": Look("Factorized Random", "#DDCC77", "X"),
    "factorized_dense": Look("Factorized Dense", "#332288", "<"),
    "none": Look("None", "#000000", "x"),
}
PEERS = {
    "flax": Look("Flax", "#999999", "o"),
    "jax": Look("JAX", "#666666", "s"),
    "torch": Look("PyTorch", "#222222", "^"),
    "jax_window": Look("JAX, windowed", "#808080", "D"),
    "projections": Look("Projections alone", "#BBBBBB", "x"),
    "torch_window": Look("PyTorch, windowed", "#444444", "v"),
}
# These were each picked as far as possible from the colours before them, under normal vision and
# simulated protanopia and deuteranopia. A name that is not listed takes a spare one by its hash.
COMMON_COLOURS = {
    "dot_product+random": "#8877FF",
    "dense+dot_product": "#444400",
    "dot_product+local_random": "#BB1199",
    "dot_product,local_random": "#885511",
    "dot_product,local_dense": "#88AA55",
    "dot_product,random": "#DD1144",
}
SPARE_COLOURS = (
    *("#0055CC", "#DDAA88", "#557744", "#7788DD", "#444477"),
    *("#995566", "#773333", "#11AABB", "#FF77CC"),
)
MARKERS = ("p", ">", "*", "d", "o", "s", "^", "D", "v", "P", "X")
DASHES = ("-", "--", ":", "-.", (0, (6, 1.5, 1, 1.5, 1, 1.5)))
MOST_STRETCHES_NAMED = 4
CHARACTERS_AN_INCH = 13


def label_of(variant: str) -> str:
    """The name in a figure of a variant, a mixture, a peer, or a list of layers with commas."""
    if variant in PEERS:
        return PEERS[variant].label
    layers = [_layer_label(layer) for layer in variant.split(",")]
    # A list repeats through the stack, so only its shortest repeating piece is named.
    pieces = (layers[:size] for size in range(1, len(layers) + 1))
    piece = next(each for each in pieces if each * (len(layers) // len(each)) == layers)
    stretches = [(name, len(list(same))) for name, same in itertools.groupby(piece)]
    if len(stretches) > MOST_STRETCHES_NAMED:
        counts = collections.Counter(layers).items()
        return ", ".join(f"{name} ×{count}" for name, count in counts) + ", interleaved"
    return " / ".join(name if count == 1 else f"{name} ×{count}" for name, count in stretches)


def colour_of(variant: str) -> str:
    """The colour depends on which variants are named, and not on their order or the figure."""
    return _look(variant).colour


def line_styles(variants: Iterable[str]) -> list[dict[str, Any]]:
    """Arguments of `plot` for each line. Lines of one colour differ in dashes and markers."""
    styles = []
    earlier: collections.Counter[str] = collections.Counter()
    for variant in variants:
        _, colour, marker = _look(variant)
        turn = earlier[colour]
        earlier[colour] += 1
        markers = [marker, *(other for other in MARKERS if other != marker)]
        dashes = DASHES[(turn + (variant in PEERS)) % len(DASHES)]
        styles.append(
            {"color": colour, "marker": markers[turn % len(markers)], "linestyle": dashes}
        )
    return styles


def _layer_label(layer: str) -> str:
    """Heads are named by their variants and the ratio of those, whichever heads they are."""
    counts = collections.Counter(sorted(group.strip() for group in layer.split("|")))
    label = " | ".join(
        " + ".join(LOOKS[part].label if part in LOOKS else part for part in _parts(group))
        for group in counts
    )
    is_even = len(set(counts.values())) == 1
    return label if is_even else f"{label} ({':'.join(map(str, counts.values()))})"


def _parts(mixture: str) -> list[str]:
    return [part.strip() for part in mixture.split("+")]


def _look(variant: str) -> Look:
    groups = variant.replace("|", ",").split(",")
    name = ",".join(sorted({"+".join(sorted(_parts(group))) for group in groups}))
    if known := LOOKS.get(name) or PEERS.get(name):
        return known
    number = zlib.crc32(name.encode(errors="replace"))  # `hash` changes with each process.
    colour = COMMON_COLOURS.get(name, SPARE_COLOURS[number % len(SPARE_COLOURS)])
    return Look(name, colour, MARKERS[number % len(MARKERS)])


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Sets the user's own Matplotlib settings aside, so that a figure is the same everywhere."""
    with matplotlib.style.context(["default", STYLE]):
        yield


@styled()
def new_figure(
    rows: int = 1, columns: int = 1, panel: tuple[float, float] = (3.4, 2.6), **options: Any
) -> tuple[Figure, np.ndarray]:
    """A figure and its `[rows, columns]` axes, each with a `panel` of that width and height.

    Sizes are in inches, and two default panels span a page. `options` go to `Figure.subplots`.
    """
    figure = Figure((columns * panel[0], rows * panel[1]), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


@styled()
def add_legend(
    figure: Figure, handles: Sequence[Any], labels: Iterable[str], title: str = ""
) -> None:
    """Adds one legend below the panels, in as many columns as fit, and makes room for it."""
    names = [legible(label) for label in labels]
    for columns in range(max(len(names), 1), 0, -1):
        legend = figure.legend(
            handles, names, loc="outside lower center", ncols=columns, title=legible(title) or None
        )
        width, height = np.divide(legend.get_window_extent().size, figure.dpi)
        if width < figure.get_figwidth() or columns == 1:
            break
        legend.remove()
    figure.set_size_inches(max(figure.get_figwidth(), width + 0.2), figure.get_figheight() + height)


def log_y_axis(axes: Any, scale: float = 1) -> None:
    """Labels show each value times `scale`. Matplotlib's own are TeX, which is turned off."""
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter(lambda y, _: f"{scale * y:,.10g}")
    axes.yaxis.set_minor_formatter(NullFormatter())


def wrapped(text: str, inches: float) -> str:
    """Matplotlib's own wrapping reads dollar signs as TeX, whatever its settings say."""
    return textwrap.fill(legible(text), int(CHARACTERS_AN_INCH * inches))


def legible(text: str) -> str:
    """Spells out each character that would be drawn as a box or as nothing."""
    glyphs = _glyphs()
    return "".join(
        character
        if ord(character) in glyphs and unicodedata.category(character)[0] != "C"
        else character.encode("unicode_escape").decode()
        for character in text
    )


@functools.cache
def _glyphs() -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont(FONT)).get_charmap())


@styled()
def save_figure(figure: Figure, path: epath.PathLike) -> list[epath.Path]:
    """Writes a PNG, a PDF and an SVG, on disk or in a bucket, and returns their paths.

    `path` may end in any of the three, or in none. The figure's layout is fixed from then on.
    """
    given = files.absolute(path)
    ending = given.suffix[1:].lower()
    stem = given.stem if ending in FORMATS else given.name
    dots = LONGEST_SIDE_IN_DOTS // max(figure.get_size_inches())
    dots = min(max(dots, FEWEST_DOTS_AN_INCH), DOTS_AN_INCH)
    paths = []
    for kind, metadata in FORMATS.items():
        content = io.BytesIO()
        figure.savefig(content, format=kind, dpi=dots, metadata=metadata)
        # Laying out is the slow part, and the three files should look alike.
        figure.set_layout_engine(None)
        paths.append(given if kind == ending else given.parent / f"{stem}.{kind}")
        paths[-1].write_bytes(content.getvalue())
    return paths
