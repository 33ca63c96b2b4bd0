"""Gates: the network that they mix, what they learn, and the student that follows from them."""

import dataclasses
from string import ascii_lowercase

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict
from scipy.special import log_softmax

from synth_flax.config.run import Config
from synth_flax.conversion import gates as gates_module
from synth_flax.conversion.gates import Gated
from synth_flax.conversion.layerwise import Layerwise
from synth_flax.conversion.request import ConvertConfig, Request, Unit
from synth_flax.conversion.sample import batches_of
from synth_flax.conversion.surgery import Surgery
from synth_flax.data.config import DataConfig
from synth_flax.data.encoding import NO_TOKENS, Pair
from synth_flax.data.tokenizers.base import ByteTokenizer
from synth_flax.layers.config import ModelConfig
from synth_flax.models.networks import Decoder, EncoderDecoder
from synth_flax.models.shapes import cache_bytes, size_in_bytes, variable_shapes
from synth_flax.parallel.mesh import ParallelConfig, build_mesh
from synth_flax.runtime.data import Data
from synth_flax.tasks.datasets import Vocabulary
from tests.runs import write_text

CONFIG = ModelConfig(
    width=8, num_layers=2, num_heads=4, num_kv_heads=2, max_length=16, window=2, sinks=1
)
CONFIG = dataclasses.replace(CONFIG, attention=("dot_product",), use_bias=True)


def drawn(network, spread=0.5):
    rng = np.random.default_rng(0)
    shapes = flatten_dict(variable_shapes(network), sep="/")
    return {name: rng.normal(0, spread, x.shape).astype("f") for name, x in shapes.items()}


def mesh_of(devices):
    return build_mesh(ParallelConfig(), jax.devices()[:devices])


def test_closed_and_open_gates_give_the_network_with_those_heads_and_the_gradient_is_right():
    rng, mesh = np.random.default_rng(0), mesh_of(2)
    config = dataclasses.replace(CONFIG, num_layers=1, num_decoder_layers=1)
    config = dataclasses.replace(config, position_bias="relative")
    teacher = EncoderDecoder(config, 7)
    weights = drawn(teacher)
    local = EncoderDecoder(dataclasses.replace(config, attention=("local_dot_product",)), 7)
    renamed = {k.replace("/dot_product/", "/local_dot_product/"): x for k, x in weights.items()}
    old, new = (
        Layerwise(network, unflatten_dict(own, sep="/"))
        for network, own in [(teacher, weights), (local, renamed)]
    )
    units = [Unit("encoder", 0), Unit("decoder", 0, 0), Unit("decoder", 0, 1)]
    gated = Gated(old, old, new, units, mesh)
    pairs = [Pair(rng.integers(7, size=n), rng.integers(7, size=n + 1)) for n in (6, 3, 5)]
    (batch,) = batches_of(pairs, mesh)
    targets = np.concatenate([pair.decoder[1:] for pair in pairs])[:, None]

    def log_probs(network, own):
        logits = jax.jit(network.apply)(unflatten_dict(own, sep="/"), batch)
        return log_softmax(np.asarray(logits)[np.asarray(batch["weights"]) > 0], -1)

    for gates, model in [(None, (teacher, weights)), ([1, 1, 1], (teacher, weights))]:
        expected = np.exp(-np.take_along_axis(log_probs(*model), targets, 1).mean())
        assert gated.perplexity(gates, [batch]) == pytest.approx(expected, rel=1e-4)
    expected = np.exp(-np.take_along_axis(log_probs(local, renamed), targets, 1).mean())
    assert gated.perplexity([0, 0, 0], [batch]) == pytest.approx(expected, rel=1e-4)

    def divergence(gates):
        with jax.set_mesh(mesh):
            found = np.asarray(gated._log_probs(gated._by_layer(gates), batch))
        wanted = log_probs(teacher, weights)
        return (np.exp(wanted) * (wanted - found[np.asarray(batch["compared"]) > 0])).sum(1).mean()

    at, steps = np.array([0.3, 0.5, 0.1]), 0.02 * np.eye(3)
    slopes = [(divergence(at + step) - divergence(at - step)) / 0.04 for step in steps]
    np.testing.assert_allclose(gated.gradient(at, batch), slopes, rtol=0.03, atol=1e-5)


def test_a_long_row_is_compared_on_targets_from_end_to_end_with_their_weights():
    pairs = [Pair(NO_TOKENS, np.ones(2001, int)), Pair(NO_TOKENS, np.ones(4, int), np.r_[1, 0, 9])]
    long, short = jax.device_get(batches_of(pairs, mesh_of(1)))
    assert len(set(long["places"][long["compared"] > 0])) == 512
    assert (long["places"].min(), long["places"].max()) == (0, 1999)
    assert short["places"][0, :2].tolist() == [0, 2]
    assert short["compared"][0, :3].tolist() == [1, 9, 0]


def surgery_on(weights, teacher, tmp_path, variant, **options):
    model = dataclasses.replace(teacher.config, attention=(variant,))
    data = DataConfig(train=str(write_text(tmp_path / "a.txt")), retrieval_share=0.5)
    config = Config(model=model, data=data)
    request = Request(config, ConvertConfig(**options), teacher.config)
    variables = jax.device_put(
        unflatten_dict(weights, sep="/"), jax.NamedSharding(mesh_of(1), jax.P())
    )
    data = Data(config, Vocabulary(ByteTokenizer()))
    return request, Surgery(request, data, teacher, variables, mesh_of(1), lambda *x: x[2]())


@pytest.mark.parametrize("variant", ["local_dot_product", "local_gated"])
def test_the_heads_that_matter_are_kept_exactly_and_the_others_shrink_the_cache(tmp_path, variant):
    teacher = Decoder(CONFIG, 258)
    weights = drawn(teacher)
    # Only the second key-value head of layer 0 and the first of layer 1 add much to the output.
    for layer, (quiet, loud) in enumerate([(slice(2), slice(2, 4)), (slice(2, 4), slice(2))]):
        weights[f"params/decoder/layer_{layer}/attention/output/kernel"][quiet] *= 0.01
        weights[f"params/decoder/layer_{layer}/attention/output/kernel"][loud] *= 4
    steps = {
        "gate_steps": 12,
        "tokens": 512,
        "fit_steps": 2,
        "match_steps": 2 * (variant == "local_gated"),
    }
    request, surgery = surgery_on(weights, teacher, tmp_path, variant, cache_share=0.6, **steps)
    units, ranking = surgery.choose()
    assert units == [Unit("decoder", 0, 0), Unit("decoder", 1, 1)]
    student = teacher.clone(config=request.with_units(units).model)
    assert student.config.variants("decoder") == (
        f"{variant}|dot_product",
        f"dot_product|{variant}",
    )
    assert 0.5 < cache_bytes(student) / cache_bytes(teacher) <= 0.6 or variant == "local_gated"

    variables = surgery.student(units)
    own, root = flatten_dict(variables, sep="/"), "params/decoder/layer_1/attention/"
    for name, rows in {"value/kernel": 1, "output/kernel": 2, "output/bias": 8}.items():
        np.testing.assert_array_equal(own[root + name][:rows], weights[root + name][:rows])
    query = root + "logits/dot_product/query/kernel"
    np.testing.assert_array_equal(own[query], weights[query][:2])
    is_matched = (own[root + "value/kernel"][1] != weights[root + "value/kernel"][1]).any()
    assert is_matched == (variant == "local_gated")

    # The student is the gated network with those gates closed.
    pair = Pair(NO_TOKENS, np.arange(3, 20))
    (batch,) = batches_of([pair], mesh_of(1))
    found = log_softmax(jax.jit(student.apply)(variables, batch)[0], -1)[
        range(16), pair.decoder[1:]
    ]
    old = surgery._taught
    gated = Gated(old, old, surgery._converted, request.candidates(), mesh_of(1))
    gates = [not row["converted"] for row in ranking.gates]
    assert gated.perplexity(gates, [batch]) == pytest.approx(np.exp(-found.mean()), rel=1e-3)


def test_matching_keeps_what_the_teacher_makes_of_a_first_token(tmp_path, monkeypatch):
    teacher = Decoder(CONFIG, 258)
    weights = drawn(teacher)
    firsts = [
        Pair(NO_TOKENS, np.array([token, 0]))
        for token in ByteTokenizer().encode([ascii_lowercase])[0]
    ]
    (batch,) = batches_of(firsts, mesh_of(1))
    wanted = jax.jit(teacher.apply)(unflatten_dict(weights, sep="/"), batch)

    def error():
        steps = {"tokens": 1024, "fit_steps": 2, "match_steps": 60}
        request, surgery = surgery_on(weights, teacher, tmp_path, "local_gated", **steps)
        student = teacher.clone(config=request.config.model)
        found = jax.jit(student.apply)(surgery.student(request.candidates()), batch)
        return np.square(found - wanted).mean()

    kept = error()
    monkeypatch.setattr("synth_flax.conversion.surgery.openings_of", lambda *_: [])
    assert kept < 0.2 * error()


def test_choosing_holds_one_copy_of_the_weights(tmp_path, monkeypatch):
    """The weights are made so large that the activations add only a tenth."""
    config = dataclasses.replace(CONFIG, width=512, head_dim=128, feed_forward_width=512)
    teacher, held = Decoder(config, 258), []

    def bytes_held():
        arrays = {x.unsafe_buffer_pointer(): x for x in jax.live_arrays() if len(x.devices()) == 1}
        return size_in_bytes(list(arrays.values()))

    def divergence(*arguments):  # Everything that the backward pass needs is held by now.
        held.append(bytes_held())
        return real(*arguments)

    real, weights, before = gates_module._divergence, drawn(teacher, 0.02), bytes_held()
    monkeypatch.setattr(gates_module, "_divergence", divergence)
    monkeypatch.setattr("synth_flax.conversion.surgery.DEVICE_TOKENS", 1)
    options = {"cache_share": 0.6, "gate_steps": 1}
    surgery_on(weights, teacher, tmp_path, "local_dot_product", **options)[1].choose()
    assert 1 < (held[0] - before) / size_in_bytes(weights) < 1.15
