"""Gives a kernel with a hand-written backward pass every other derivative too.

JAX cannot take the forward-mode derivative of such a kernel. Here its tangent is a primitive of
our own. `grad` only transposes that primitive, which runs the kernel's backward pass. Anything
else (`jvp`, a Hessian) evaluates or differentiates it, and only then is a plain function traced.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Function = Callable[..., Any]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def differentiable(kernel: Function, plain: Function, inputs: Any, fixed: Any) -> jax.Array:
    """`kernel(*inputs, *fixed)`, which `plain` must equal. Only `inputs` are differentiated."""
    return kernel(*inputs, *fixed)


@differentiable.defjvp
def _differentiable_jvp(
    kernel: Function, plain: Function, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    inputs, fixed = jax.lax.stop_gradient(primals)
    output, pull_back = jax.vjp(lambda inputs: kernel(*inputs, *fixed), inputs)

    def tangent(known: Any, d_inputs: Any) -> jax.Array:
        (inputs, fixed), _ = known
        return jax.jvp(lambda inputs: plain(*inputs, *fixed), (inputs,), (d_inputs,))[1]

    def plain_gradients(inputs: Any, fixed: Any, d_output: jax.Array) -> Any:
        return jax.vjp(lambda inputs: plain(*inputs, *fixed), inputs)[1](d_output)[0]

    def gradients(known: Any, d_output: jax.Array) -> Any:
        primals, pull_back = known
        (value,) = pull_back(jax.lax.stop_gradient(d_output))
        return _standing_for(plain_gradients, (*primals, d_output), value)

    rules = _Rules(tangent, tangent, gradients)
    return (
        _standing_for(lambda inputs, fixed: plain(*inputs, *fixed), primals, output),
        _bind(rules, (primals, pull_back), tangents[0], like=output),
    )


class _Rules(NamedTuple):
    """Two ways to compute `f(first, second)` and, if it is linear in `second`, its transpose."""

    evaluate: Function
    plain: Function
    transpose: Function | None = None


def _standing_for(plain: Function, arguments: Any, value: Any) -> Any:
    """Returns `value`, which the kernel computed, with the derivatives of `plain(*arguments)`.

    A `custom_jvp` would not do: `scan` drops its rule, and a second derivative is then wrong.
    """
    rules = _Rules(lambda _, value: value, lambda arguments, _: plain(*arguments))
    return _bind(rules, arguments, value, like=value)


def _bind(rules: _Rules, first: Any, second: Any, like: Any) -> Any:
    leaves, tree = jax.tree.flatten((first, second))
    results, result_tree = jax.tree.flatten(like)
    types = tuple(jax.typeof(result) for result in results)
    return jax.tree.unflatten(
        result_tree, _p.bind(*leaves, rules=rules, trees=(tree, result_tree), types=types)
    )


def _flat(function: Function, trees: Any, *leaves: Any) -> list[Any]:
    return jax.tree.leaves(function(*trees[0].unflatten(leaves)))


def _evaluate(*leaves: Any, rules: _Rules, trees: Any, types: Any) -> list[Any]:
    return _flat(rules.evaluate, trees, *leaves)


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, rules: _Rules, trees: Any, types: Any
) -> Any:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_flat, rules.plain, trees), tuple(primals), tangents)


def _transpose(d_results: Any, *leaves: Any, rules: _Rules, trees: Any, types: Any) -> list[Any]:
    assert rules.transpose is not None
    first, _ = trees[0].unflatten(leaves)
    d_result = trees[1].unflatten(map(ad.instantiate_zeros, d_results))
    gradients = jax.tree.leaves(rules.transpose(first, d_result))
    pairs = zip(leaves, [None] * (len(leaves) - len(gradients)) + gradients, strict=True)
    return [gradient if ad.is_undefined_primal(leaf) else None for leaf, gradient in pairs]


def _batch(
    leaves: Sequence[Any], axes: Sequence[Any], *, rules: _Rules, trees: Any, types: Any
) -> Any:
    size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)
    leaves = jax.vmap(lambda *leaves: leaves, tuple(axes), axis_size=size)(*leaves)
    mapped = jax.tree.map(jax.vmap, rules)
    types = tuple(jax.core.ShapedArray((size, *each.shape), each.dtype) for each in types)
    return _p.bind(*leaves, rules=mapped, trees=trees, types=types), [0] * len(types)


_p = Primitive("attention_derivative")
_p.multiple_results = True
_p.def_impl(_evaluate)
_p.def_abstract_eval(lambda *_, types, **__: types)
mlir.register_lowering(_p, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_p] = _jvp
ad.primitive_transposes[_p] = _transpose
batching.primitive_batchers[_p] = _batch
