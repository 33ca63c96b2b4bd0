"""Forward-mode and second derivatives, through kernels whose backward pass is written by hand."""

import chex
import jax
import jax.numpy as jnp
import pytest

from tests.attention import harness
from tests.attention.harness import make_input, make_layer, make_variables, padded


def losses(name, wrap):
    """On the fast path, and on the slow one, which JAX differentiates by itself."""
    layer, valid = make_layer(name, causal=True, sinks=0), padded()["valid"]

    def loss(params, **slow):
        def apply(x):
            with harness.taking("blocks"):
                return layer.apply({"params": params}, x, valid, **slow)

        return jnp.sin(wrap(apply)(make_input())).sum()

    return loss, lambda params: loss(params, mask=True), make_variables(layer)["params"]


def in_a_scanned_stack(apply):
    layer = jax.checkpoint(jax.jit(lambda x, _: (apply(x), None)))
    return lambda x: jax.lax.scan(layer, x, length=2)[0]


DERIVATIVES = {
    "jvp": lambda f, p: jax.jvp(f, (p,), (p,)),
    "forward over reverse": lambda f, p: jax.jvp(jax.grad(f), (p,), (p,)),
    "reverse over reverse": lambda f, p: jax.grad(lambda p: _size(jax.grad(f)(p)))(p),
    "reverse over forward": lambda f, p: jax.grad(lambda q: jax.jvp(f, (q,), (p,))[1])(p),
    "hessian": lambda f, p: jax.hessian(lambda s: f(jax.tree.map(lambda x: x * s[0] + s[1], p)))(
        jnp.array([1.0, 0.0])
    ),
}


def _size(tree):
    return sum(jnp.sqrt(1 + leaf**2).sum() for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize(
    ("name", "derivative", "wrap"),
    [
        ("random", "jvp", in_a_scanned_stack),
        ("random", "reverse over reverse", in_a_scanned_stack),
        ("dense", "forward over reverse", in_a_scanned_stack),
        ("local_dot_product", "reverse over forward", lambda apply: apply),
        ("local_random", "hessian", lambda apply: apply),
    ],
)
def test_a_derivative_equals_that_of_the_slow_path(name, derivative, wrap):
    fast, slow, params = losses(name, wrap)
    found, expected = (
        jax.jit(DERIVATIVES[derivative], static_argnums=0)(f, params) for f in (fast, slow)
    )
    chex.assert_trees_all_close(found, expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    "wrap", [in_a_scanned_stack, lambda f: lambda x: jax.vmap(f)(jnp.stack([x, -x]))]
)
def test_a_gradient_keeps_the_fast_path_under_scan_and_vmap(wrap):
    fast, slow, params = losses("dense", wrap)
    lowered = jax.jit(jax.grad(fast)).lower(params)
    assert f"{harness.MAX_LENGTH}x{harness.MAX_LENGTH}xf32" not in lowered.as_text()
    expected = jax.jit(jax.grad(slow))(params)
    chex.assert_trees_all_close(lowered.compile()(params), expected, atol=1e-3, rtol=1e-3)
