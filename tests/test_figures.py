import matplotlib
import pytest
from matplotlib.colors import to_rgb

from synth_flax.figures import (
    PEERS,
    add_legend,
    colour_of,
    label_of,
    line_styles,
    new_figure,
    save_figure,
    styled,
)
from synth_flax.rounding import decimals_for_spread, significant
from synth_flax.synthesizers.registry import BUILT_IN, VARIANTS

OURS = [name for name, variant in VARIANTS.items() if variant in BUILT_IN]


@styled()
def drawn():
    figure, ((axes,),) = new_figure()
    add_legend(figure, axes.plot([0, 1], marker="o"), ["$a^$ <b>"])
    return figure


def test_the_three_files_keep_their_text_and_depend_on_no_date_or_setting(tmp_path, monkeypatch):
    first = save_figure(drawn(), tmp_path / "new/a.pdf")
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "0")
    with matplotlib.rc_context({"savefig.bbox": "tight", "axes.facecolor": "black"}):
        second = save_figure(drawn(), tmp_path / "model.rank=4")
    assert [path.name for path in first] == ["a.png", "a.pdf", "a.svg"]
    assert second[0].name == "model.rank=4.png"
    png, pdf, svg = (path.read_bytes() for path in first)
    assert [path.read_bytes() for path in second] == [png, pdf, svg]
    assert png.startswith(b"\x89PNG")
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf
    assert b">$a^$ &lt;b&gt;</text>" in svg


@pytest.mark.pod
def test_the_three_files_can_go_to_a_bucket(bucket):
    save_figure(drawn(), bucket.url("pictures/a"))
    assert sorted(bucket.names()) == ["pictures/a.pdf", "pictures/a.png", "pictures/a.svg"]
    assert bucket.get("pictures/a.pdf").startswith(b"%PDF")


def test_only_peers_are_grey_and_no_other_name_takes_a_built_in_colour():
    colours = {colour_of(name) for name in OURS}
    others = {colour_of(f"mine_{number}") for number in range(99)} | {colour_of("random+dense")}
    assert len(colours) == len(OURS) and len(others) > 5 and colours.isdisjoint(others)
    assert all(len(set(to_rgb(colour))) > 1 for colour in colours | others)
    assert all(len(set(to_rgb(colour_of(peer)))) == 1 for peer in PEERS)


def test_a_colour_depends_only_on_the_variants_that_are_named():
    assert colour_of("random,random") == colour_of("random")
    assert colour_of("random + mine") == colour_of("mine+random")
    assert colour_of("dense,dense,mine,dense") == colour_of("mine,dense")


def test_lines_of_one_variant_share_a_colour_and_nothing_else():
    first, other, second = line_styles(["random", "dense", "random"])
    assert [key for key in first if first[key] == second[key]] == ["color"]
    assert [other] == line_styles(["dense"])


@pytest.mark.parametrize(
    ("variant", "label"),
    [
        ("local_random+my_own", "Local Random + my_own"),
        ("dense,none,dense,none", "Dense / None"),
        ("random,random,dot_product", "Random ×2 / Dot Product"),
        ("dense,random,dense,random,dense", "Dense ×3, Random ×2, interleaved"),
        ("torch", "PyTorch"),
    ],
)
def test_labels(variant, label):
    assert label_of(variant) == label


def test_rounding_keeps_the_digits_that_mean_something():
    values = [123456, 9.996, 0.0012345, 0, float("inf")]
    assert list(map(significant, values)) == ["123,000", "10.0", "0.00123", "0", "inf"]
    assert list(map(decimals_for_spread, [0.0432, 0.0123, 612.0])) == [2, 3, -2]
