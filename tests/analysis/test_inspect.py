import shutil
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import synth_flax
from synth_flax.analysis import inspecting
from synth_flax.analysis.legends import Entry
from synth_flax.analysis.plots import Histogram, draw_histograms, draw_map, draw_mixtures
from synth_flax.cli.main import main
from synth_flax.data.batching import collate
from synth_flax.data.encoding import Pair, Shape
from synth_flax.errors import UserError
from synth_flax.figures import save_figure
from synth_flax.inference.attention_maps import AttentionMap, attention_maps, mixture_weights
from synth_flax.layers.config import ModelConfig
from synth_flax.layers.self_attention import SynthesizerAttention
from synth_flax.models.networks import EncoderDecoder
from synth_flax.models.parameters import LayerAddress
from synth_flax.models.shapes import variable_shapes
from synth_flax.parallel.mesh import ParallelConfig, build_mesh
from tests.attention.harness import normal, taking
from tests.runs import FIXTURES, TINY_GPT2

pytestmark = pytest.mark.usefixtures("devices")
RUNS = FIXTURES / "format_1"


def test_the_maps_times_the_values_give_what_the_fast_paths_compute():
    config = ModelConfig(
        width=8,
        num_heads=2,
        num_layers=2,
        max_length=10,
        encoder_attention=("fixed_random+factorized_random", "factorized_dense"),
        decoder_attention=("random|local_dense", "dense+dot_product"),
        window=(3, 4),
        position_bias="relative",
    )
    network = EncoderDecoder(config, 20)
    leaves, structure = jax.tree.flatten(variable_shapes(network))
    variables = structure.unflatten(normal(x.shape, seed) / 2 for seed, x in enumerate(leaves))
    pair = Pair(np.arange(2, 9), np.arange(3, 12))
    (maps,) = attention_maps(network, variables, build_mesh(ParallelConfig()), [pair], str)

    def values_and_outputs():
        seen = {}

        def keep(method, arguments, keywords, context):
            result = method(*arguments, **keywords)
            if isinstance(context.module.parent, SynthesizerAttention):
                side, layer, _, name = context.module.path
                if context.method_name == "__call__" and name in ("value", "output"):
                    seen[f"{side}:{layer[-1]}", name] = result if name == "value" else arguments[0]
            return result

        with nn.intercept_methods(keep), taking("blocks"):
            network.apply(variables, collate([[pair]], Shape(10, 10)))
        return seen

    seen = jax.device_get(jax.jit(values_and_outputs)())
    assert list(maps) == ["encoder:0", "encoder:1", "decoder:0", "decoder:1"]
    assert maps["decoder:1"].tokens == list(map(str, range(3, 11)))
    for layer, (tokens, weights) in maps.items():
        mixed = weights @ seen[layer, "value"][0, :, : len(tokens)]
        np.testing.assert_allclose(
            mixed.swapaxes(0, 1), seen[layer, "output"][0, : len(tokens)], atol=1e-5
        )

    logits = np.exp(variables["params"]["decoder"]["layer_1"]["attention"]["logits"]["mixing"])
    found = mixture_weights(network, variables)
    assert list(found) == ["encoder:0", "decoder:1"]
    expected = dict(zip(["dense", "dot_product"], logits / logits.sum(), strict=True))
    assert found["decoder:1"] == pytest.approx(expected, abs=1e-6)


def test_a_language_model_labels_each_byte_and_refuses_what_it_cannot_show():
    model = synth_flax.load(RUNS / "language_model")
    (maps,) = model.attention_maps(["a é"])
    tokens, weights = maps["decoder:0"]
    assert tokens == ["a", " ", r"\xc3", r"\xa9"]
    np.testing.assert_allclose(np.tril(weights).sum(-1), 1, atol=1e-6)
    for arguments, message in [
        (["text"], "list of texts"),
        ([[""]], "empty text"),
        ([["a" * 999]], "text 1 has 999 tokens"),
        ([["a"], ["b"]], "only an encoder-decoder"),
    ]:
        with pytest.raises(UserError, match=message):
            model.attention_maps(*arguments)


def test_a_decoder_reads_the_target_or_else_the_models_own_answer():
    model = synth_flax.load(RUNS / "translation")
    (given,), (own,) = model.attention_maps(["red"], ["cat"]), model.attention_maps(["red"])
    assert given["encoder:0"].tokens[-1] == "</s>"
    assert "".join(given["decoder:0"].tokens).replace(" ", "") == "<s>cat"
    assert len(own["decoder:0"].tokens) > 1
    assert model.generate(["red"])[0].startswith("".join(own["decoder:0"].tokens[1:]).strip())


def test_inspect_overlays_checkpoints_on_the_runs_own_evaluation_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(RUNS / "converted", "seed=0")
    Path("out").mkdir()
    Image.new("L", (1, 1)).save("out/attention_encoder_0.png")
    models = ["seed=0/checkpoints/0", "seed=0"]
    arguments = ["inspect", *models, "data.train=seed=0/data.txt", "--output", "out"]
    result = CliRunner().invoke(main, [*arguments, "--examples", "2"], catch_exceptions=False)
    assert [synth_flax.load(model).step for model in models] == [0, 4]
    assert [line.split()[:2] for line in result.stdout.splitlines()[1:]] == [
        [model, f"decoder:{layer}"] for model in models for layer in (0, 1)
    ]
    assert "not drawn by this command: attention_encoder_0 in" in result.stderr
    pictures = {path.stem for path in Path("out").glob("*.pdf")}
    assert all(Image.open(f"out/{name}.png").format == "PNG" for name in pictures)
    legend = Path("out/histograms.svg").read_text("utf-8")
    assert "step=4</text>" in legend and "seed=0" not in legend
    assert pictures >= {"histograms", "model_1_attention_decoder_0", "model_2_attention_decoder_1"}


@pytest.mark.parametrize(
    ("more", "message"), [([], "give --text"), (["--input", "blank.jsonl"], "blank.jsonl")]
)
def test_with_no_text_to_read_nothing_is_written(tmp_path, monkeypatch, more, message):
    monkeypatch.chdir(tmp_path)
    Path("blank.jsonl").write_text('{"text": ""}')
    result = CliRunner().invoke(main, ["inspect", str(TINY_GPT2), "--output", "a", *more])
    assert result.exit_code == 1 and message in result.stderr
    assert not Path("a").exists()


def test_histograms_and_mixtures_draw_their_numbers():
    sharp, flat = Histogram(), Histogram()
    sharp.add(np.eye(4)[None], causal=False), flat.add(np.full((1, 4, 4), 0.25), causal=False)
    a, b = Entry("random", "a"), Entry("dense", "b")
    (axes,) = draw_histograms({a: {"encoder:0": sharp}, b: {"encoder:0": flat}}).axes
    drawn = [{i: y for i, y in enumerate(line.get_data().values) if y} for line in axes.patches]
    assert drawn == [{0: 0.75, 49: 0.25}, {12: 1}]
    ticks = [label.get_text() for label in axes.get_yticklabels(which="both")]
    assert "100" in ticks and not any("$" in tick for tick in ticks)
    (axes,) = draw_mixtures({a: {"decoder:0": {"random": 0.25, "dense": 0.75}}}).axes
    assert [(bar.get_x(), bar.get_width()) for bar in axes.patches] == [(0, 0.25), (0.25, 0.75)]


@pytest.mark.parametrize("causal", [False, True])
def test_a_histogram_counts_each_visible_weight_once(causal):
    rng, histogram, visible = np.random.default_rng(0), Histogram(), []
    for length in rng.integers(1, 9, 5):
        weights = rng.uniform(size=(3, length, length))
        histogram.add(weights, causal)
        pairs = [(i, j) for i in range(length) for j in range(length) if j <= i or not causal]
        visible += [weights[head, i, j] for head in range(3) for i, j in pairs]
    assert histogram.counts.sum() == len(visible)
    assert histogram.deviation == pytest.approx(np.std(visible))
    assert histogram.shares[0] == pytest.approx(np.mean(np.array(visible) < 0.02))


@pytest.mark.filterwarnings("error")
def test_any_token_is_drawn_as_text(tmp_path):
    tokens = ["$a^$", " кот", "\n", "日", "x" * 99]
    figure = draw_map("$run^$", AttentionMap(tokens, np.eye(5)[None]))
    save_figure(figure, tmp_path / "a")
    labels = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert labels == ["$a^$", "·кот", r"\n", r"\u65e5", "x" * 13 + "…"]


def test_a_histogram_leaves_out_the_pairs_beyond_a_local_layers_window():
    config = ModelConfig(attention=("local_random", "local_random+dot_product"), window=2, sinks=1)
    counts = []
    for number in range(2):
        histogram = Histogram()
        (mask,) = inspecting._masks(LayerAddress("decoder", number), config).values()
        histogram.add(np.zeros((1, 5, 5)), **mask)
        counts.append(histogram.counts.sum())
    assert counts == [1 + 2 + 3 + 3 + 3, 1 + 2 + 3 + 4 + 5]
