"""Spends a budget on the heads or layers whose gates are lowest."""

import bisect
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from synth_flax.conversion.request import ConvertConfig, Unit
from synth_flax.errors import UserError

Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Ranking:
    """How the heads or layers were chosen.

    Attributes:
      gates: rows in the network's order, with the `layer`, the `head` (None for a whole layer),
        its `gate`, and whether it was `converted`.
      curve: for `convert.perplexity_rise`, the `perplexity` at each `count` of layers that was
        tried, on a sample and before recovery. A count of 0 is the teacher.
      variant: what they were converted to.
    """

    gates: list[Row]
    curve: list[Row]
    variant: str


@dataclasses.dataclass(frozen=True)
class Caches:
    """The teacher's cache in bytes, and what converting each unit of its decoder saves."""

    teacher: int
    saved: Mapping[Unit, float]

    def share(self, converted: Sequence[Unit]) -> float:
        return 1 - sum(self.saved[unit] for unit in converted) / self.teacher

    def require_reachable(self, share: float, length: int) -> None:
        if (least := self.share(list(self.saved))) > share:
            raise UserError(
                f"convert.cache_share is {share}, but at {length} tokens the cache would still be "
                f"{least:.3g} of the teacher's with all that may change converted; choose a "
                "local variant, a smaller model.window, more convert.layers or a greater "
                "convert.report_length"
            )


def rank(
    gates: Mapping[Unit, float],
    options: ConvertConfig,
    caches: Caches,
    perplexity: Callable[[Sequence[Unit]], float],
    variant: str,
) -> tuple[list[Unit], Ranking]:
    """Also returns the chosen units, in the network's order.

    `perplexity` takes the units to convert, and is the teacher's if there are none.
    """
    order = sorted(gates, key=gates.__getitem__)
    counts, curve = range(1, len(order) + 1), dict[int, float]()

    def rise(count: int) -> float:
        for each in {0, count} - curve.keys():
            curve[each] = perplexity(order[:each])
        return curve[count] / curve[0] - 1

    if options.cache_share:
        count = next(n for n in counts if caches.share(order[:n]) <= options.cache_share)
    elif options.perplexity_rise is None:
        count = options.count or len(order)
    elif not (count := bisect.bisect(counts, options.perplexity_rise, key=rise)):
        raise UserError(
            f"convert.perplexity_rise is {options.perplexity_rise}, but converting only the "
            f"cheapest layer, {order[0].layer}, raises the perplexity by {rise(1):.3g} of the "
            "teacher's"
        )
    chosen = [unit for unit in gates if unit in order[:count]]
    rows = [
        {"layer": str(unit.layer), "head": unit.head, "gate": gate, "converted": unit in chosen}
        for unit, gate in gates.items()
    ]
    points = [{"count": count, "perplexity": curve[count]} for count in sorted(curve)]
    return chosen, Ranking(rows, points, variant)
