"""Choosing layers: the mixes that are tried, the probe, and the budgets."""

import dataclasses

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from synth_flax.conversion.layerwise import Layerwise
from synth_flax.conversion.ranking import Caches, Sums, Trials, rank
from synth_flax.conversion.request import ConvertConfig
from synth_flax.conversion.sample import batches_of, copying_probe, recalled_words
from synth_flax.data.encoding import NO_TOKENS, Pair
from synth_flax.data.tokenizers.base import ByteTokenizer
from synth_flax.errors import UserError
from synth_flax.layers.config import ModelConfig
from synth_flax.layers.layer_groups import unstack_layers
from synth_flax.models.networks import Classifier, Decoder, EncoderDecoder, MaskedLanguageModel
from synth_flax.models.parameters import LayerAddress
from synth_flax.models.shapes import variable_shapes
from synth_flax.parallel.mesh import ParallelConfig, build_mesh

CONFIG = ModelConfig(
    width=4, num_layers=2, num_heads=2, max_length=6, window=2, sinks=1, position_bias="relative"
)
LAYERS = [LayerAddress("decoder", number) for number in range(30)]


def test_a_mix_of_layers_scores_as_the_whole_network_with_those_layers_does():
    rng, mesh = np.random.default_rng(0), build_mesh(ParallelConfig(), jax.devices()[:2])

    def network(encoder, decoder, **keys):
        variants = {"encoder_attention": encoder, "decoder_attention": decoder}
        return EncoderDecoder(dataclasses.replace(CONFIG, **variants, **keys), 7)

    old, new = ("dot_product",), ("local_dot_product",)
    teacher = network(old, old, scan=True)
    variables = jax.tree.map(lambda x: rng.normal(size=x.shape), variable_shapes(teacher))
    variables = jax.tree.map(np.float32, variables)
    pairs = [Pair(rng.integers(7, size=n), rng.integers(7, size=n + 1)) for n in (6, 3, 5)]
    (batch,) = batches_of(pairs, mesh, lambda pair: pair.decoder[1:] < 3)

    def renamed(*layers):
        own = jax.tree.map(lambda x: x, unstack_layers(variables))
        for side, number in layers:
            logits = own["params"][side][f"layer_{number}"]["attention"]["logits"]
            logits["local_dot_product"] = logits.pop("dot_product")
        return own

    def log_probs(network, variables):
        logits = jax.jit(network.apply)(variables, batch)
        return log_softmax(np.asarray(logits)[np.asarray(batch["weights"])], -1)

    unchanged = Layerwise(teacher, variables, mesh)
    converted = Layerwise(network(new, new), renamed(*unchanged.layers), mesh)
    trials = Trials(unchanged, unchanged, converted, [batch] * 8, [], lambda *given: given[2]())
    group = [LayerAddress("decoder", 0), LayerAddress("encoder", 1)]
    own, (none, mixed) = trials([[], group], "trying")

    wanted = log_probs(teacher, variables)
    found = log_probs(network(old + new, new + old), renamed(*group))
    targets = np.concatenate([pair.decoder[1:] for pair in pairs])[:, None]
    for row, expected in (own, wanted), (none, wanted), (mixed, found):
        each = (np.exp(wanted) * (wanted - expected)).sum(-1)
        divergences = {
            "divergence": each.mean(),
            "recall_divergence": each[targets[:, 0] < 3].mean(),
        }
        perplexity = np.exp(-np.take_along_axis(expected, targets, 1).mean())
        assert row == pytest.approx(divergences | {"perplexity": perplexity}, 1e-3, 1e-6)
    assert mixed["divergence"] > 1e-3


@pytest.mark.parametrize("recalled, expected", [(0, None), (19, None), (20, 0.25)])
def test_a_few_recalled_words_are_too_few_to_rank_on(recalled, expected):
    sums = Sums(100, divergence=1, loss=1, right=1, recalled=recalled, recall_divergence=5)
    assert sums.as_text().get("recall_divergence") == expected


def test_a_long_row_is_compared_on_targets_from_end_to_end():
    mesh = build_mesh(ParallelConfig(), jax.devices()[:1])
    pairs = [Pair(NO_TOKENS, np.ones(length + 1, int)) for length in (2000, 3)]
    long, short = jax.device_get(batches_of(pairs, mesh))
    assert len(set(long["places"][long["compared"]])) == 512
    assert (long["places"].min(), long["places"].max()) == (0, 1999)
    assert short["places"][short["compared"]].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "row, recalled",
    [
        ("xA..A", "    A"),
        ("xA.A", "    "),  # The window holds it.
        ("xA..A.A", "    A  "),
        ("xAB.yAB", "     A "),  # Copying predicts the rest of a name.
        ("xe..e", "     "),  # Other rows have it too.
    ],
)
def test_a_recalled_word_is_rare_and_was_last_seen_beyond_the_window(row, recalled):
    own, other = (Pair(NO_TOKENS, np.array(list(text.encode()))) for text in (row, "e.xy"))
    marks = recalled_words([own, other], window=2)(own)
    assert "".join(np.where(marks, list(row[1:]), " ")) == recalled[1:]


@pytest.mark.parametrize("length", [8, 17, 512, 5000])
@pytest.mark.parametrize("kind", [Decoder, MaskedLanguageModel])
def test_the_probe_asks_only_for_tokens_that_lie_far_back(kind, length):
    tokenizer = ByteTokenizer().with_options(mask_id=300)
    text = [Pair(NO_TOKENS, np.random.default_rng(0).integers(3, 200, size=400))]
    network = kind(dataclasses.replace(CONFIG, max_length=length), 301)
    first, second = copying_probe(network, tokenizer, text, 2, seed=0)
    asked = np.flatnonzero(first.scored) + (kind is Decoder)
    tokens = first.decoder if kind is Decoder else first.decoder[1:]
    distance = len(tokens) - 2 - min(len(tokens) // 4, 64)
    assert len(tokens) == min(length, 2048) and distance >= len(tokens) // 2 and len(asked)
    np.testing.assert_array_equal(tokens[asked], tokens[asked - distance])
    if kind is MaskedLanguageModel:
        np.testing.assert_array_equal(np.flatnonzero(first.source != tokens), asked)
    assert not np.array_equal(first.decoder, second.decoder)
    assert copying_probe(Classifier(network.config, 301, 2), tokenizer, text, 2, seed=0) == []


def made_up_trials(groups, label):
    """Later layers cost more on text. Layer 0 is the cheapest there, and is the one that copies."""

    def row(group):
        divergence = sum(0.001 * (1 + layer.number) for layer in group)
        copying = 2.0 * (LAYERS[0] in group)
        perplexity = 20 * (1 + divergence)
        return {"divergence": divergence, "perplexity": perplexity, "copy_divergence": copying}

    return row([]), list(map(row, groups))


def choose(**keys):
    caches = Caches(3000, dict.fromkeys(LAYERS, 99))
    return rank(made_up_trials, LAYERS, ConvertConfig(**keys), caches, "local_dense")


@pytest.mark.parametrize(
    "keys, count",
    [
        ({"count": 14}, 14),
        ({"cache_share": 0.51}, 15),
        ({"cache_share": 0.5}, 16),
        *(({"perplexity_rise": 0.001 * sum(range(2, n + 2)) + 1e-4}, n) for n in (1, 2, 3, 4, 29)),
    ],
)
def test_a_budget_takes_the_cheapest_layers_and_spares_the_one_that_copies(keys, count):
    layers, ranking = choose(**keys)
    assert layers == LAYERS[1 : count + 1] and ranking.chosen == count
    assert ranking.layers[-1]["layer"] == "decoder:0"
    counts = [row["count"] for row in ranking.curve]
    assert counts == sorted(counts) and {0, count, 30} <= set(counts) and len(counts) < 15


def test_a_layer_that_recalls_words_is_spared_though_it_is_cheap_on_text_and_copying():
    def trials(groups, label):
        teacher, rows = made_up_trials(groups, label)
        recall = [{"recall_divergence": 0.2 * (LAYERS[1] in group)} for group in groups]
        return teacher, list(map(dict.__or__, rows, recall))

    layers, _ = rank(trials, LAYERS, ConvertConfig(count=28), Caches(0, {}), "local_dense")
    assert layers == LAYERS[2:]


@pytest.mark.parametrize("seed", range(3))
def test_a_measure_with_large_values_does_not_drown_out_the_others(seed):
    rng = np.random.default_rng(seed)
    names = ("divergence", "recall_divergence", "copy_divergence")
    columns, unusual = rng.uniform(1, 1.5, (3, 30)), rng.choice(30, 3, replace=False)
    columns[range(3), unusual] = 3
    columns *= [[0.01], [0.02], [5]]

    def trials(groups, label):
        sums = [columns[:, [layer.number for layer in group]].sum(1) for group in groups]
        return {}, [dict(zip(names, each, strict=True)) for each in sums]

    layers, _ = rank(trials, LAYERS, ConvertConfig(count=27), Caches(0, {}), "local_dense")
    assert set(LAYERS) - set(layers) == {LAYERS[number] for number in unusual}


def test_a_measure_that_is_only_rounding_noise_does_not_decide():
    def trials(groups, label):
        teacher, rows = made_up_trials(groups, label)
        noise = [{"recall_divergence": 1e-9 + 1e-7 * (LAYERS[1] in group)} for group in groups]
        return teacher, list(map(dict.__or__, rows, noise))

    layers, _ = rank(trials, LAYERS, ConvertConfig(count=3), Caches(0, {}), "local_dense")
    assert layers == LAYERS[1:4]


def test_a_budget_that_nothing_fits_is_refused_and_one_that_all_fit_takes_all():
    with pytest.raises(UserError, match=r"decoder:1, raises the perplexity by 0\.002"):
        choose(perplexity_rise=0.001)
    assert choose(perplexity_rise=9)[0] == LAYERS
