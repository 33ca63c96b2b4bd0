"""What a transfer keeps of a network's outputs, and what it refuses."""

import dataclasses

import jax
import numpy as np
import pytest

from synth_flax.errors import UserError
from synth_flax.layers.config import ModelConfig
from synth_flax.models.networks import Classifier, Decoder, EncoderDecoder
from synth_flax.models.parameters import map_parameters
from synth_flax.models.shapes import variable_shapes
from synth_flax.synthesizers.base import resize_rows, resize_table
from synth_flax.synthesizers.registry import VARIANTS
from synth_flax.transfer.lora import LoraConfig
from synth_flax.transfer.weights import Transfer
from tests.runs import named_leaves

CONFIG = ModelConfig(
    width=8, num_layers=1, num_heads=2, max_length=9, rank=2, window=3, use_bias=True
)
BATCH = {"inputs": np.random.default_rng(0).integers(11, size=(2, 6))}
EVERY_PART = "+".join(VARIANTS)


def network(variant, kind=Decoder, classes=0, **changes):
    return kind(dataclasses.replace(CONFIG, attention=(variant,), **changes), 11, classes)


def drawn(network, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype("f"), variable_shapes(network))


def moved(before, after):
    variables = drawn(before, 0)
    # A new gate's weights are zeros, which the variants' own tests check.
    fresh = map_parameters(lambda path, x: x * ("output_gate" not in path), drawn(after, 1))
    return variables, jax.jit(Transfer(before, after))(variables, fresh)


def outputs(network, variables):
    return jax.jit(network.apply)(variables, BATCH)


@pytest.mark.parametrize("variant, mixing", [("dot_product", "learned"), (EVERY_PART, "sum")])
def test_added_parts_change_no_output_and_get_gradients(variant, mixing):
    before, after = network(variant), network(EVERY_PART, mixing=mixing)
    old, new = moved(before, after)

    def total(variables):
        logits = after.apply(variables, BATCH)
        return (logits**2).sum(), logits

    gradients, logits = jax.jit(jax.grad(total, has_aux=True))(new)
    np.testing.assert_allclose(logits, outputs(before, old), atol=1e-4)
    parts = gradients["params"]["decoder"]["layer_0"]["attention"]["logits"]
    for part in VARIANTS.keys() - {"fixed_random"}:
        assert max(abs(leaf).max() for leaf in jax.tree.leaves(parts[part])) > 1e-4, part


@pytest.mark.parametrize("length", [6, 20])
def test_another_length_changes_no_output_that_both_can_give(length):
    before = network(EVERY_PART)
    after = network(EVERY_PART, max_length=length, max_target_length=length, factor_size=3)
    old, new = moved(before, after)
    np.testing.assert_allclose(outputs(after, new), outputs(before, old), atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_a_grown_table_continues_its_diagonals_and_its_first_column(seed):
    rng = np.random.default_rng(seed)
    size, length = rng.integers(3, 7), rng.integers(8, 16)
    by_distance, (queries, keys) = rng.normal(size=40), np.indices((length, length))

    def table(distances):
        return np.where(keys == 0, 9, by_distance[distances])[None].astype("f")

    grown = resize_table(table(keys - queries)[:, :size, :size], (1, 2), length)
    np.testing.assert_array_equal(grown, table(np.clip(keys - queries, 2 - size, size - 1)))


@pytest.mark.parametrize("order", [1, -1])
def test_a_window_as_long_as_the_input_keeps_a_dot_products_weights_and_outputs(order):
    before, after = [network("dot_product"), network("local_dot_product", window=6)][::order]
    old, new = moved(before, after)
    np.testing.assert_allclose(outputs(after, new), outputs(before, old), atol=1e-5)


def test_grown_rows_repeat_the_later_half():
    assert resize_rows(np.arange(4)[:, None], 0, 9)[:, 0].tolist() == [0, 1, 2, 3, 2, 3, 2, 3, 2]


def test_the_report_names_what_is_new_resized_and_dropped():
    before = network("dot_product", EncoderDecoder, num_layers=2, use_bias=False)
    after = network("random", Classifier, 3, num_layers=2, use_bias=False, max_length=4)
    loaded, resized, new, dropped = Transfer(before, after).report()
    assert (loaded, resized) == ("loaded 15 arrays", "resized: encoder/positions")
    assert new == "new: encoder/layer_{0,1}/attention/logits/random/table, head/bias, head/kernel"
    assert "decoder/norm/scale" in dropped and "encoder/layer_{0,1}/attention/logits/dot" in dropped


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"num_decoder_layers": 2}, "saved model has no layer decoder:1"),
        ({"tie_embeddings": False}, "saved model has no embedding/outputs"),
        ({"use_bias": False}, "no place for decoder/layer_0/attention/output/bias"),
        ({"feed_forward_width": 4}, r"down/kernel was \(32, 8\) and is now \(4, 8\)"),
        ({"rank": 1}, "rank was 2 and is now 1"),
        ({"max_target_length": 4}, "decoder:0, model.factor_size was 3 and is now 2"),
        ({"window": 5}, "model.window was 3 and is now 5"),
    ],
)
def test_what_cannot_be_explained_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        Transfer(network(EVERY_PART), network(EVERY_PART, **changes))


@pytest.mark.parametrize("scan", [False, True])
def test_adapters_start_at_nothing_and_add_a_matrix_of_their_rank(scan):
    variables = drawn(network("dot_product", num_decoder_layers=2, scan=scan), 0)
    lora, rng = LoraConfig(rank=1, targets=("*/value/*", "*/output/*")), np.random.default_rng(0)
    adapted, before = (
        jax.jit(lora.add_adapters)(variables, jax.random.key(0)),
        named_leaves(variables),
    )
    merge = jax.jit(lora.merged)
    assert all(np.array_equal(x, before[k]) for k, x in named_leaves(merge(adapted)).items())

    adapters = adapted["params"]["lora"]
    adapted["params"]["lora"] = jax.tree.map(lambda x: rng.normal(size=x.shape), adapters)
    changes = {k: np.asarray(x) - before[k] for k, x in named_leaves(merge(adapted)).items()}
    changed = {name: change for name, change in changes.items() if change.any()}
    assert {name.split("/")[-2] for name in changed} == {"value", "output"}
    for name, change in changed.items():
        for layer in change if scan else [change]:
            matrix = (layer.swapaxes(0, 1) if "value" in name else layer).reshape(8, 8)
            assert np.linalg.matrix_rank(matrix, tol=1e-3) == 1


@pytest.mark.parametrize(
    ("was", "now"),
    [
        (("dot_product", "none"), ("dense+dot_product+random", "dense")),
        (("random+dense", "none"), ("dense+random", "none")),
    ],
)
def test_cross_attention_that_only_gains_parts_changes_no_output(was, now):
    before, after = (
        network("random", EncoderDecoder, num_decoder_layers=2, cross_attention=names)
        for names in (was, now)
    )
    assert not Transfer(before, after).changes_nothing
    old, new = moved(before, after)
    batch = BATCH | {"source": BATCH["inputs"], "source_valid": BATCH["inputs"] > 0}
    expected = jax.jit(before.apply)(old, batch)
    np.testing.assert_allclose(jax.jit(after.apply)(new, batch), expected, atol=1e-4)


def test_cross_attention_that_loses_a_part_keeps_the_other_at_its_strength():
    before, after = (
        network("random", EncoderDecoder, cross_attention=(name,))
        for name in ("random+dot_product", "random+dense")
    )
    old, new, fresh = (
        variables["params"]["decoder"]["layer_0"]["cross_attention"]
        for variables in (*moved(before, after), drawn(after, 1))
    )
    was, now = (jax.nn.softmax(own["mixing"])[0] * own["random"]["table"] for own in (old, new))
    np.testing.assert_allclose(now, was, atol=1e-6)
    np.testing.assert_array_equal(new["dense"]["table"], fresh["dense"]["table"])


def test_regrouped_heads_keep_their_weights_there_and_back():
    keys = {"num_heads": 6, "num_kv_heads": 3, "head_dim": 4, "window": 9, "query_key_norm": True}
    whole = network("dot_product", **keys)
    mixed = network("dot_product|local_dot_product|dot_product", **keys)
    old, new = moved(whole, mixed)
    # This window hides nothing.
    np.testing.assert_allclose(outputs(mixed, new), outputs(whole, old), atol=1e-4)
    back = Transfer(mixed, whole)
    assert not (back.new or back.dropped or back.resized or back.changes_nothing)
    jax.tree.map(np.testing.assert_array_equal, back(new, drawn(whole, 2)), old)


def test_heads_that_change_their_variant_start_afresh_and_the_others_are_resized():
    before, after = network("random+dense"), network("local_dense|random", context_length=12)
    old, new = map(named_leaves, moved(before, after))
    transfer, root = Transfer(before, after), "params/decoder/layer_0/attention/logits"
    assert {path[5] for path in transfer.new} == {"local_dense"}
    assert {path[5] for path in transfer.dropped} == {"dense", "mixing"}
    assert [path[-1] for path in transfer.resized] == ["table", "positions"]
    alpha = jax.nn.softmax(old[f"{root}/mixing"])[0]
    kept = new[f"{root}/random/table"][:, :9, :9]
    np.testing.assert_allclose(kept, alpha * old[f"{root}/random/table"][1:], atol=1e-6)


def test_a_weight_with_some_fresh_heads_counts_as_untrained():
    transfer = Transfer(network("random|local_random"), network("random"))
    assert [path[5:] for path in transfer.untrained] == [("random", "table")]
    with pytest.raises(UserError, match=r"model\.window was 3 and is now 5"):
        Transfer(network("local_random"), network("random|local_random", window=5))


def test_a_part_that_all_groups_gain_is_silenced_through_the_norm_that_they_share():
    before = network("dense|random", query_key_norm=True)
    after = network("dense+random+dot_product", query_key_norm=True)
    old, new = moved(before, after)
    np.testing.assert_allclose(outputs(after, new), outputs(before, old), atol=1e-4)


def test_a_shared_norm_cannot_be_silenced_for_only_some_heads():
    before, after = (network(f"dot_product{x}random", query_key_norm=True) for x in "|+")
    with pytest.raises(UserError, match="all its heads share query_norm"):
        moved(before, after)
