"""Finds a layout's fields among a source's column names."""

from collections.abc import Sequence

from synth_flax.data.records import Layout
from synth_flax.errors import UserError

_MOST_LISTED_CHARACTERS = 300


def find_columns(names: Sequence[str], layout: Layout) -> dict[str, list[int]]:
    """The positions that each field could have. Its own name wins over its aliases."""
    folded = [_fold(name) for name in names]
    found = {}
    for field in layout.required + layout.optional:
        for wanted in map(_fold, (field, *layout.aliases.get(field, ()))):
            if wanted in folded:
                found[field] = [index for index, name in enumerate(folded) if name == wanted]
                break
    return found


def match_columns(
    names: Sequence[str], layout: Layout, where: str, advice: str = ""
) -> dict[str, int]:
    """The position of each field. Refuses a missing required one, and an ambiguous one."""
    found = find_columns(names, layout)
    for field in layout.required:
        if field not in found:
            present = ", ".join(map(repr, names)) or "none"
            if len(present) > _MOST_LISTED_CHARACTERS:
                present = present[:_MOST_LISTED_CHARACTERS] + "…"
            raise UserError(f"{where}: no column {field!r}; the columns are {present}{advice}")
    for positions in found.values():
        if len(positions) > 1:
            raise UserError(f"{where}: {len(positions)} columns are named {names[positions[0]]!r}")
    return {field: positions[0] for field, positions in found.items()}


def _fold(name: str) -> str:
    return name.strip().casefold()
