"""The parts that BERT adds. tests/pretrained holds their values to those of `transformers`."""

import jax
import numpy as np
import pytest

from synth_flax.errors import UserError
from synth_flax.layers.config import ModelConfig
from synth_flax.models.networks import MaskedLanguageModel
from synth_flax.models.shapes import variable_shapes

SEPARATOR = 3


def test_packed_texts_have_their_own_token_types():
    sizes = {"width": 8, "num_layers": 1, "num_heads": 2, "attention": ("dot_product",)}
    config = ModelConfig(**sizes, token_types=2, separator_id=SEPARATOR, output_transform=True)
    network, rng = MaskedLanguageModel(config, 5), np.random.default_rng(0)
    variables = jax.tree.map(lambda x: rng.normal(size=x.shape), variable_shapes(network))
    texts = rng.integers(0, 5, (16, 6))
    apply = jax.jit(network.apply)
    alone = apply(variables, {"source": texts, "source_valid": texts >= 0})
    rows, segments = texts.reshape(8, 12), np.tile(np.repeat([1, 2], 6), (8, 1))
    packed = {"source": rows, "source_valid": rows >= 0, "source_segments": segments}
    np.testing.assert_allclose(apply(variables, packed).reshape(alone.shape), alone, atol=1e-4)


def test_a_separator_needs_a_second_type():
    with pytest.raises(UserError, match=r"needs model\.token_types"):
        ModelConfig(separator_id=SEPARATOR)
