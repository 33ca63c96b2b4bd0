import chex
import jax
import pytest
from jax.sharding import AxisType

from tests.attention import harness
from tests.attention.harness import make_input, make_layer, make_variables, packed, padded


@pytest.mark.parametrize(
    ("name", "masks", "rows", "options"),
    [
        ("random", padded(), 4, {"causal": True}),
        ("factorized_dense", padded(), 4, {"causal": True}),
        ("random+dot_product", packed(), 4, {}),
        # Two examples a device, with a table and a dropout pattern to split by head.
        ("dense", padded(), 8, {"position_bias": "relative", "dropout_rate": 0.3}),
        # The mesh divides the heads but not the batch.
        ("factorized_random", {}, 3, {}),
    ],
)
def test_a_mesh_equals_one_device(name, masks, rows, options):
    if jax.device_count() < 8:
        pytest.skip("needs 8 devices")
    layer = make_layer(name, **options)
    order = [row % harness.BATCH for row in range(rows)]
    x, masks = jax.tree.map(lambda array: array[order], (make_input(), masks))
    arguments = make_variables(layer), x, masks
    expected = harness.run(layer, "blocks", *arguments)

    mesh = jax.make_mesh((2, 2, 2), ("data", "fsdp", "tensor"), (AxisType.Auto,) * 3)
    with jax.set_mesh(mesh):
        traced = jax.jit(harness.forward_and_backward(layer, "blocks")).trace(*arguments)
        assert "shard_map" in str(traced.jaxpr)
        result = jax.device_get(traced.lower().compile()(*arguments))
    chex.assert_trees_all_close(result, expected, atol=1e-4, rtol=1e-4)
