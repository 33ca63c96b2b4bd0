"""Small layers and inputs, and their comparison with the reference.

Compiling is most of the suite's time, so a layer's program is kept and masks are its arguments.
"""

import contextlib
import functools
from unittest import mock

import chex
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from synth_flax import SynthesizerAttention, mesh_axes
from synth_flax.attention import attend, local, operands
from synth_flax.synthesizers.registry import VARIANTS
from tests import reference

BATCH, HEADS, WIDTH, RANK = 4, 2, 12, 3
MAX_LENGTH = 13  # Prime, so no block divides it and no two factors make it.
SMALL_BLOCK = 5
WINDOW, SINKS = 3, 2

# `:sum` asks for the plain sum. Between them, these join every form of logits to every other.
MIXTURES = [
    "random+dot_product",
    "dense+dot_product:sum",
    "local_random+local_gated+local_dot_product",
    "local_gated+local_dot_product+dot_product",
    "fixed_random+factorized_random+random",
    "factorized_random+factorized_dense+dense",
]
EVERY_VARIANT = [*VARIANTS, *MIXTURES]


def make_layer(name, **options):
    variant, _, mixing = name.partition(":")
    defaults = {"num_heads": HEADS, "max_length": MAX_LENGTH, "rank": RANK}
    defaults |= {"window": WINDOW, "sinks": SINKS}
    return SynthesizerAttention(variant, mixing=mixing or "learned", **defaults | options)


def ignores_input(name):
    return set(name.partition(":")[0].split("+")) <= reference.IGNORE_INPUT


def normal(shape, seed=0):
    """Numbers that bfloat16 holds exactly, so that both sides start from the same ones."""
    return np.random.default_rng(seed).normal(size=shape).astype(jnp.bfloat16).astype(np.float32)


def make_input(length=MAX_LENGTH, seed=100):
    return normal((BATCH, length, WIDTH), seed)


@functools.cache
def variable_shapes(layer):
    return jax.eval_shape(layer.init, jax.random.key(0), make_input(1))


def make_variables(layer):
    """Unlike initial values, these have sharp tables, non-zero biases and uneven mixing."""
    leaves, structure = jax.tree.flatten_with_path(variable_shapes(layer))
    return structure.unflatten(
        normal(leaf.shape, seed) * (0.25 if path[-1].key == "kernel" else 1)
        for seed, (path, leaf) in enumerate(leaves)
    )


def padded(length=MAX_LENGTH, holes=True):
    """A full row, a short one, one with holes (the first key too), and one of padding alone."""
    valid = np.arange(length) < np.array([length, length // 2, length - 2, 0])[:, None]
    if holes:
        valid[2, [0, 3, 4]] = False
    return {"valid": valid}


def packed(length=MAX_LENGTH):
    """Segments that cross blocks, one of a single token, padding between two, and hidden keys."""
    rows = ["1111222222333", "1222222220000", "1110022222222", "0000000000000"]
    stretch = np.arange(length) * MAX_LENGTH // length
    valid = np.ones((BATCH, length), bool)
    valid[2, [0, length - 3]] = False
    return {"segment_ids": np.array([[*map(int, row)] for row in rows])[:, stretch], "valid": valid}


stock_attention = jax.nn.dot_product_attention


def like_cudnn(query, key, value, bias=None, mask=None, *, implementation, **options):
    """XLA's attention, with cuDNN's limits on an A100 and its way of adding a mask to the bias."""
    assert implementation == "cudnn" and query.dtype in (jnp.bfloat16, jnp.float16)
    assert query.shape[1] % 2 == 0
    if query.shape[3] > 128 or query.shape[3] % 8:
        raise NotImplementedError("The head dim must be <= 128 and a multiple of 8")
    if options.get("local_window_size"):
        assert options["is_causal"] and bias is None and mask is None
    if mask is not None:
        hidden = -(2.0**41) if query.dtype == jnp.bfloat16 else -(2.0**15)
        bias = jnp.where(mask, 0, hidden).astype(query.dtype) + (0 if bias is None else bias)
    assert bias is None or bias.shape[2:] == (query.shape[1],) * 2
    wide = (x.astype(jnp.float32) for x in (query, key, value))
    with jax.named_scope("like_cudnn"):
        return stock_attention(*wide, bias, **options).astype(query.dtype)


def widened(subscripts, first, second):
    """The numbers of an accelerator's bf16 × bf16 = f32, which a CPU lacks for some layouts."""
    return jnp.einsum(subscripts, first.astype(jnp.float32), second.astype(jnp.float32))


@contextlib.contextmanager
def taking(path):
    """Sends small inputs down a path that a platform takes, or that only long inputs would.

    `whole` and `blocks` are a CPU's. `accelerator` is a GPU's XLA, `cudnn` adds a stand-in for that
    kernel, and `tpu` is a TPU's XLA. `:wide` after any of them treats every window as wide.
    """
    path, _, wide = path.partition(":")
    platform = {"accelerator": "gpu", "cudnn": "gpu", "tpu": "tpu"}.get(path, "cpu")
    small = {"CPU_NARROW": 0, "ACCELERATOR_NARROW": 0} if wide else {}
    if path != "whole":
        small |= {"CPU_BLOCK": SMALL_BLOCK, "ACCELERATOR_BLOCK": SMALL_BLOCK}
    if path == "blocks":
        # A head at a time, in a band of two tiles and one of the queries left over.
        small |= {"CPU_TILE": 1, "MAX_BANDS": 1}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(mesh_axes, "target_platform", lambda: platform))
        stack.enter_context(mock.patch.dict(vars(attend), small))
        if path != "whole":
            for sizes in (local.BLOCK, local.SHARED_BLOCK):
                stack.enter_context(mock.patch.dict(sizes, {platform: local.ALIGNMENT}))
        if platform != "cpu":
            stack.enter_context(mock.patch.object(operands._narrow_matmul, "fun", widened))
        if path == "cudnn":
            stack.enter_context(mock.patch.object(jax.nn, "dot_product_attention", like_cudnn))
        yield


def dropout_rngs():
    return {"dropout": jax.random.key(7)}


def dropout_pattern(layer, length):
    span = layer.window if layer.causal else 2 * layer.window - 1
    keys = span + layer.sinks if reference.is_windowed(layer) else length
    shape = layer.num_heads, length, keys
    return layer.apply({}, False, shape, rngs=dropout_rngs(), method="_dropout_pattern")


def cotangent(shape):
    return normal(shape, seed=200)


def forward_and_backward(layer, path="whole"):
    def program(variables, x, masks):
        def apply(params, x):
            return layer.apply(variables | {"params": params}, x, **masks, rngs=dropout_rngs())

        with taking(path):
            y, pull_back = jax.vjp(apply, variables["params"], x)
            d_params, d_x = pull_back(cotangent(y.shape).astype(y.dtype))
        return y, {"params": d_params, "x": d_x}

    return program


@functools.cache
def compiled(layer, path):
    return jax.jit(forward_and_backward(layer, path))


def run(layer, path, variables, x, masks):
    """The output, and the gradients of its product with `cotangent`."""
    return jax.device_get(compiled(layer, path)(variables, x, masks))


def assert_matches_reference(result, layer, variables, x, masks):
    y, gradients = result
    chex.assert_equal_shape([y, x])
    tolerance = 1e-4 if y.dtype == jnp.float32 else 3e-2
    dropout = np.asarray(dropout_pattern(layer, x.shape[1])) if layer.dropout_rate else None

    def expected(inputs):
        moved = variables | {"params": inputs["params"]}
        return reference.attention(layer, moved, inputs["x"], **masks, dropout=dropout)

    inputs = {"params": variables["params"], "x": x}
    np.testing.assert_allclose(np.float32(y), expected(inputs), atol=tolerance, rtol=tolerance)

    leaves, structure = jax.tree.flatten(inputs)
    rng, step, weights = np.random.default_rng(0), 1e-6, cotangent(y.shape)
    for index, (path, gradient) in enumerate(jax.tree.leaves_with_path(gradients)):
        direction, gradient = rng.normal(size=gradient.shape), np.float64(gradient)
        ahead, behind = list(leaves), list(leaves)
        ahead[index] = np.float64(leaves[index]) + step * direction
        behind[index] = np.float64(leaves[index]) - step * direction
        change = expected(structure.unflatten(ahead)) - expected(structure.unflatten(behind))
        # Along a standard normal direction, a wrong gradient is off by about its error's norm.
        allowed = 2 * tolerance * (np.linalg.norm(gradient) + 1)
        error = abs((gradient * direction).sum() - (change * weights).sum() / (2 * step))
        assert error < allowed, f"gradient of {jax.tree_util.keystr(path)}"


def check(layer, path, masks, x=None, variables=None):
    x = make_input() if x is None else x
    variables = make_variables(layer) if variables is None else variables
    result = run(layer, path, variables, x, masks)
    assert_matches_reference(result, layer, variables, x, masks)
    return result


def equations(function, *arguments):
    """Every operation of the traced program, those inside loops, branches and calls included."""

    def walk(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from walk(inner)

    return list(walk(jax.make_jaxpr(function)(*arguments).jaxpr))


def primitives(function, *arguments):
    return {equation.primitive.name for equation in equations(function, *arguments)}
