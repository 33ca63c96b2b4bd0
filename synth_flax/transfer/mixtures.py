"""Moves one layer's weights to other variants, and keeps its logits where that is possible."""

from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp

from synth_flax.errors import UserError
from synth_flax.models.parameters import Path
from synth_flax.synthesizers.registry import Mixture
from synth_flax.transfer.heads import Flat, Overlap, rows_of, weights_by_head

MIXING = ("params", "mixing")


def part_weights(mixture: Mixture, variables: Flat) -> dict[str, jax.Array | float]:
    """Each part's α."""
    if not mixture.learns_weights:
        return dict.fromkeys(mixture.parts, 1.0)
    alpha = jax.nn.softmax(variables[MIXING])  # It may span hosts, and then cannot be iterated.
    return {name: alpha[number] for number, name in enumerate(mixture.parts)}


def keeps_all_parts(before: Mixture, after: Mixture) -> bool:
    """Whether the layer can keep its outputs. It cannot if it gains or loses its window."""
    same_reach = (before.local_part is None) == (after.local_part is None)
    return same_reach and before.parts.keys() <= after.parts.keys()


def inherited_parts(before: Mixture, after: Mixture) -> dict[str, str]:
    """For each part that starts from trained weights, the part that had them."""
    gone = [name for name in before.parts if name not in after.parts]
    heirs = {
        new: old
        for new, part in after.parts.items()
        for old in gone
        if old in part.takes_weights_of
    }
    return heirs | {name: name for name in after.parts if name in before.parts}


def scale_parts(
    mixture: Mixture, variables: Flat, factors: Mapping[str, jax.Array | float]
) -> Flat:
    """Multiplies the logits of each named part by its factor."""
    for name, factor in factors.items():
        if isinstance(factor, float) and factor == 1:
            continue
        linear_in = mixture.parts[name].linear_in()
        if not linear_in:
            raise UserError(
                f"the variant '{name}' cannot join or leave a trained mixture, as its logits "
                "cannot be scaled; give it a method linear_in"
            )
        roots = [(*mixture.path_of(name), weight) for weight in linear_in]
        scaled = [path for path in variables for root in roots if path[1 : 1 + len(root)] == root]
        variables = variables | {path: variables[path] * factor for path in scaled}
    return variables


def remix(old: Flat, new: Flat, before: Mixture, after: Mixture) -> Flat:
    """`new` has the kept parts' weights already. If all are kept, the others start at zero."""
    if not before.parts:  # A block that gains cross-attention starts by adding nothing.
        return {path: array * (path[1] != "output") for path, array in new.items()}
    was, now = part_weights(before, old), part_weights(after, new)
    factors = {heir: was[name] / now[heir] for heir, name in inherited_parts(before, after).items()}
    silenced = dict.fromkeys(after.parts, 0.0) if keeps_all_parts(before, after) else {}
    return scale_parts(after, new, {**silenced, **factors})


def inherited_paths(before: Mixture, after: Mixture) -> dict[Path, Path]:
    """For each weight of a part that starts trained, the path that it had."""
    inherited, old = inherited_parts(before, after), weights_by_head(before)
    paths = [path for path in weights_by_head(after) if path[1] in inherited]
    sources = {path: (path[0], inherited[path[1]], *path[2:]) for path in paths}
    return {path: source for path, source in sources.items() if source in old}


def regroup(old: Flat, new: Flat, pieces: Collection[Overlap]) -> Flat:
    """Moves a layer's weights to its new groups of heads. Each piece changes as a layer would.

    A weight that a group's heads share comes from the largest piece that had it.
    """
    new = dict(new)
    trained = {path for piece in pieces for path in inherited_paths(piece.before, piece.after)}
    for piece in sorted(pieces, key=lambda piece: len(piece.kv_heads)):
        before, after = piece.before, piece.after
        _require_silenceable(piece, trained)
        was, now = piece.take(old, new)
        inherited = inherited_paths(before, after)
        for path, source in inherited.items():
            now[path] = at_own_length(after, path, was[source], now[path].shape)
        now = remix(was, now, before, after)
        for path, is_by_head in weights_by_head(after).items():
            if is_by_head:
                rows = rows_of(new[path], piece.new.kv_heads, piece.kv_heads)
                new[path] = jnp.asarray(new[path], now[path].dtype).at[rows].set(now[path])
            elif path in inherited or path not in trained:
                new[path] = now[path]
    return new


def _require_silenceable(piece: Overlap, trained: Collection[Path]) -> None:
    """The parts that these heads gain start at zero, which must not affect the other heads."""
    before, after = piece.before, piece.after
    if not keeps_all_parts(before, after):
        return
    for path, is_by_head in weights_by_head(after).items():
        if is_by_head or path not in trained or path[1] in before.parts:
            continue
        if path[2] in after.parts[path[1]].linear_in():
            raise UserError(
                f"'{path[1]}' cannot start at zero in only some heads of '{after.variant}', as all "
                f"its heads share {path[2]}; first give the layer one variant, then add the others"
            )


def at_own_length(
    mixture: Mixture, path: Path, array: jax.Array, shape: tuple[int, ...]
) -> jax.Array:
    """One of a mixture's trained weights, at the mixture's own length."""
    _, part, *inside = path
    if array.shape == shape:
        return array
    return mixture.parts[part].resize("/".join(inside), array, shape)
