"""The traced program, forward and backward, never expands the logits for the whole batch."""

import math

import numpy as np
import pytest

from tests.attention import harness
from tests.attention.harness import EVERY_VARIANT, ignores_input, make_layer

# Many more examples than heads, so that a table is far smaller than batch × length × length.
BATCH = 16
SHORT, LONG = 96, 1100


def largest_array(name, length, mask_names, **options):
    """In units of batch × length × length, so that a reshaped array is found too."""
    layer = make_layer(name, max_length=length, **options)
    x = np.zeros((BATCH, length, harness.WIDTH), np.float32)
    masks = {mask: np.ones((BATCH, length), np.int32) for mask in mask_names}
    program = harness.forward_and_backward(layer)
    traced = harness.equations(program, harness.variable_shapes(layer), x, masks)
    sizes = (math.prod(result.aval.shape) for each in traced for result in each.outvars)
    return max(sizes) / (BATCH * length**2)


@pytest.mark.parametrize("name", [name for name in EVERY_VARIANT if ignores_input(name)])
def test_logits_that_ignore_the_input_stay_shared_even_when_short(name):
    options = {"causal": True, "position_bias": "relative", "dropout_rate": 0.1}
    assert largest_array(name, SHORT, ["valid"], **options) < 1


@pytest.mark.parametrize("name", EVERY_VARIANT)
def test_long_inputs_are_never_expanded(name):
    assert largest_array(name, LONG, ["valid"], causal=True) < 1


@pytest.mark.parametrize("name", ["random", "factorized_random+factorized_dense+dense"])
def test_long_packed_inputs_are_never_expanded(name):
    assert largest_array(name, LONG, ["segment_ids"], position_bias="recency") < 1


def test_unpadded_logits_stay_shared_too():
    assert largest_array("random+factorized_random", SHORT, []) < 1


def test_the_search_finds_an_expanded_array():
    assert largest_array("dot_product", SHORT, []) == harness.HEADS
