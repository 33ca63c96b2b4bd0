"""The checks that every variant should pass, for use on your own."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import chex
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from synth_flax.attention.explicit import spell_out, visible_pairs
from synth_flax.attention.logits import LOWEST_LOGIT
from synth_flax.attention.mask import Mask
from synth_flax.errors import UserError, require_known
from synth_flax.layers.self_attention import SynthesizerAttention
from synth_flax.synthesizers import probing
from synth_flax.synthesizers.base import Synthesizer

__all__ = ["check_variant"]

# The sizes all differ, so that no mix-up of two axes goes unseen.
_BATCH, _WIDTH_OF_A_HEAD = 3, 8
_LAYER = {"num_heads": 2, "max_length": 14, "window": 4}

_assert_close = functools.partial(
    chex.assert_trees_all_close, rtol=1e-3, atol=1e-3, include_default_message=False
)


def check_variant(name: str, *, skip: Collection[str] = (), **arguments: Any) -> None:
    """Raises an `AssertionError` that names each property that a variant or a mixture breaks.

    Args:
      name: a registered variant, or several joined by `+` or by `|`.
      skip: the properties to leave out, among `batch`, `causality`, `padding`, `packing`,
        `window`, `cache`, `gradients`, `fast_path`, `linear_in` and `resize`.
      **arguments: those of `SynthesizerAttention`, such as `options`. Unless they say which it is,
        the layer is checked both as a causal one and as one that is not.
    """
    skipped = [skip] if isinstance(skip, str) else skip
    for each in skipped:
        require_known("property", each, _CHECKS)
    broken: dict[str, str] = {}
    for causal in [arguments["causal"]] if "causal" in arguments else [True, False]:
        settings: dict[str, Any] = _LAYER | arguments | {"causal": causal}
        layer = SynthesizerAttention(name, **settings, parent=None)
        case = _Case(layer)
        if fault := _fault_of_form(case):
            raise AssertionError(f"the variant '{name}' cannot run: with causal={causal}, {fault}")
        for label, check in _CHECKS.items():
            if label in {*skipped, *broken} or (label in _ONLY_CAUSAL and not causal):
                continue
            try:
                with jax.default_matmul_precision("highest"):
                    check(case)
            except probing.Unfit as error:
                # The layer refuses every call of such a variant, and says which property is why.
                if error.broken not in skipped:
                    broken.setdefault(error.broken, f"with causal={causal}, {error}")
            except (AssertionError, UserError) as error:
                broken[label] = f"with causal={causal}, {error}"
    if broken:
        reasons = "".join(f"\n- {label}: {reason}" for label, reason in broken.items())
        raise AssertionError(f"the variant '{name}' breaks {', '.join(broken)}{reasons}")


@dataclasses.dataclass(frozen=True)
class _Case:
    """A layer, with random tokens and with weights that are not as they started."""

    layer: SynthesizerAttention

    @functools.cached_property
    def x(self) -> jax.Array:
        length = self.layer.max_length or _LAYER["max_length"]
        shape = (_BATCH, length, self.layer.num_heads * _WIDTH_OF_A_HEAD)
        return jax.random.normal(jax.random.key(0), shape)

    @functools.cached_property
    def variables(self) -> Any:
        return _moved_variables(self.layer, self.x)

    @property
    def cut(self) -> int:
        return self.x.shape[1] // 2

    @functools.cached_property
    def valid(self) -> jax.Array:
        """The first row is full, and the others end at `cut`."""
        return (jnp.arange(self.x.shape[1]) < self.cut) | (jnp.arange(_BATCH) == 0)[:, None]

    @functools.cached_property
    def alone(self) -> jax.Array:
        """The outputs when nothing follows the first `cut` tokens."""
        return self.apply(self.x[:, : self.cut])

    def apply(self, *arguments: Any, method: str = "__call__") -> Any:
        return _apply(self.layer, method, self.variables, *arguments)

    @functools.cached_property
    def trained(self) -> tuple[jax.Array, Any]:
        return _output_and_gradients(self.layer, False, self.variables, self.x, self.valid)

    def parts(self) -> list[tuple[Synthesizer, dict[tuple[str, ...], jax.Array]]]:
        """Each part of the mixture, with its own flat variables."""
        mixtures = self.layer.mixtures(self.x.shape[2], jnp.float32).values()
        flat = flatten_dict(self.variables)
        return [
            (part, {(k[0], *k[3:]): flat[k] for k in flat if k[1:3] == ("logits", name)})
            for mixture in mixtures
            for name, part in mixture.parts.items()
        ]


def _fault_of_form(case: _Case) -> UserError | None:
    """What stops the layer from being built, such as a wrong shape. Every check would repeat it."""
    try:
        jax.eval_shape(case.layer.init, jax.random.key(0), case.x)
    except UserError as error:
        return None if isinstance(error, probing.Unfit) else error
    return None


def _batch(case: _Case) -> None:
    outputs = case.apply(case.x.at[0].multiply(-1)[:, : case.cut])
    _assert_close(outputs[1:], case.alone[1:], custom_message="other examples change the outputs")


def _causality(case: _Case) -> None:
    outputs = case.apply(case.x)[:, : case.cut]
    _assert_close(outputs, case.alone, custom_message="later tokens change the outputs")


def _padding(case: _Case) -> None:
    outputs = case.apply(jnp.where(case.valid[..., None], case.x, 10), case.valid)[1:, : case.cut]
    _assert_close(outputs, case.alone[1:], custom_message="padding changes the outputs")


def _packing(case: _Case) -> None:
    index, start = jnp.arange(case.x.shape[1]), 3
    segment_ids = jnp.tile(1 + (index >= start) + (index >= start + case.cut), (_BATCH, 1))
    outputs = case.apply(jnp.roll(case.x, start, axis=1), None, segment_ids)
    own = jnp.roll(outputs, -start, axis=1)[:, : case.cut]
    _assert_close(own, case.alone, custom_message="its neighbours change an example's outputs")


def _window(case: _Case) -> None:
    """Applies if every part has an option `window`, as a `LocalSynthesizer` does."""
    parts: list[Any] = [part for part, _ in case.parts()]
    if not all(hasattr(part, "window") for part in parts):
        return
    window = max(part.window for part in parts)
    sinks = max(getattr(part, "sinks", 0) for part in parts)
    seen = visible_pairs(Mask(False, window=window, sinks=sinks), *case.x.shape[:2])
    weigh = jax.jit(functools.partial(case.layer.apply, return_weights=True))
    share = weigh(case.variables, case.x)[1].sum(-1, where=~seen).mean()
    if share > 1e-6:
        raise AssertionError(f"{share:.0%} of its attention is outside its window of {window}")


def _cache(case: _Case) -> None:
    """Prompts of different lengths are each continued until the longest is at its limit."""
    x, rows, full = case.x, jnp.arange(_BATCH)[:, None], case.apply(case.x)
    lengths = jnp.maximum(case.cut - rows, 1)
    prefill = functools.partial(case.layer.apply, method="prefill", slots=x.shape[1])
    _, cache = jax.jit(prefill)(case.variables, x, jnp.arange(x.shape[1]) < lengths)
    for step in range(x.shape[1] - case.cut):
        outputs, cache = case.apply(x[rows, lengths + step], cache, method="decode")
        message = "decoding differs from the full pass"
        _assert_close(outputs, full[rows, lengths + step], custom_message=message)


def _gradients(case: _Case) -> None:
    outputs, (gradients, _) = case.trained
    message = "an output or a gradient is not finite"
    chex.assert_tree_all_finite(case.trained, custom_message=message, include_default_message=False)
    flat = flatten_dict(gradients, sep="/")
    # A weight may also have no gradient because the softmax ignores it, like the keys' bias.
    for name in [name for name in flat if not flat[name].any()]:
        variables = flatten_dict(case.variables, sep="/")
        variables[f"params/{name}"] *= 2
        changed, _ = _output_and_gradients(
            case.layer, False, unflatten_dict(variables, sep="/"), case.x, case.valid
        )
        _assert_close(changed, outputs, custom_message=f"{name} matters, but gets no gradient")


def _fast_path(case: _Case) -> None:
    slow = _output_and_gradients(case.layer, True, case.variables, case.x, case.valid)
    _assert_close(case.trained, slow, custom_message="it differs from the spelled-out logits")


def _linear_in(case: _Case) -> None:
    for part, own in case.parts():
        if names := part.linear_in():
            doubled = {path: own[path] * (2 if path[1] in names else 1) for path in own}
            _assert_close(
                _logits(part, doubled, case.x),
                jnp.maximum(2 * _logits(part, own, case.x), LOWEST_LOGIT),
                custom_message=f"the logits are not proportional to {names}",
            )
            start = functools.partial(part.init_with_output, method=probing.guarded)
            gate = jax.jit(start)(jax.random.key(0), case.x)[0].gate
            if gate is not None and (gate != 1).any():
                raise AssertionError("its gate must start at 1, or joining a mixture changes that")


def _resize(case: _Case) -> None:
    for part, own in case.parts():
        if part.position_axes or type(part).resize is not Synthesizer.resize:
            spec = dataclasses.replace(part.spec, length_limit=2 * case.x.shape[1])
            longer = part.clone(spec=spec, **part.fixed_options())
            shapes = flatten_dict(jax.eval_shape(longer.init, jax.random.key(0), case.x))
            grown = {
                path: array
                if array.shape == shapes[path].shape
                else longer.resize("/".join(path[1:]), array, shapes[path].shape)
                for path, array in own.items()
            }
            message = "a greater max_length changes the logits of the trained positions"
            logits = _logits(longer, grown, case.x)
            _assert_close(logits, _logits(part, own, case.x), custom_message=message)


_CHECKS: dict[str, Callable[[_Case], None]] = {
    "batch": _batch,
    "causality": _causality,
    "padding": _padding,
    "packing": _packing,
    "window": _window,
    "cache": _cache,
    "gradients": _gradients,
    "fast_path": _fast_path,
    "linear_in": _linear_in,
    "resize": _resize,
}
_ONLY_CAUSAL = ("causality", "cache")


@functools.partial(jax.jit, static_argnums=0)
def _moved_variables(layer: SynthesizerAttention, x: jax.Array) -> Any:
    variables = layer.init(jax.random.key(1), x)
    noise = probing.noise_like(jax.random.key(2), variables["params"])
    return {**variables, "params": jax.tree.map(jnp.add, variables["params"], noise)}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(layer: SynthesizerAttention, method: str, variables: Any, *arguments: Any) -> Any:
    return layer.apply(variables, *arguments, method=method)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _output_and_gradients(
    layer: SynthesizerAttention, slow: bool, variables: Any, x: jax.Array, valid: jax.Array
) -> tuple[jax.Array, Any]:
    """The gradients are those of the parameters and of the input."""

    def run(params: Any, x: jax.Array) -> jax.Array:
        result: Any = layer.apply({**variables, "params": params}, x, valid, return_weights=slow)
        return (result[0] if slow else result) * valid[..., None]

    outputs, backward = jax.vjp(run, variables["params"], x)
    return outputs, backward(jnp.cos(x))


@functools.partial(jax.jit, static_argnums=0)
def _logits(part: Synthesizer, own: Any, x: jax.Array) -> jax.Array:
    described: Any = part.apply(unflatten_dict(own), x, method=probing.guarded)
    return spell_out(described, Mask(causal=False), x.shape[1])
