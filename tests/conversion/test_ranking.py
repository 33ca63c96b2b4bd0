"""From gates to a choice: the budgets, and the map of the heads."""

import csv

import numpy as np
import pytest
from etils import epath

from synth_flax.conversion.ranking import Caches, rank
from synth_flax.conversion.report import map_of_gates, write_ranking
from synth_flax.conversion.request import ConvertConfig, Unit
from synth_flax.errors import UserError

UNITS = [Unit("decoder", number) for number in range(30)]
GATES = dict(zip(UNITS, np.random.default_rng(0).permutation(30) / 30, strict=True))


def choose(**keys):
    """Each layer saves 3.3% of the cache, and adds 1% to the perplexity."""
    caches = Caches(3000, dict.fromkeys(UNITS, 99))
    return rank(GATES, ConvertConfig(**keys), caches, lambda some: 100 + len(some), "local_dense")


@pytest.mark.parametrize(
    "keys, count",
    [
        ({"count": 14}, 14),
        ({"cache_share": 0.51}, 15),
        ({"cache_share": 0.5}, 16),
        *(({"perplexity_rise": 0.01 * n + 1e-4}, n) for n in (1, 2, 3, 4, 29, 30)),
    ],
)
def test_a_budget_takes_the_lowest_gates(keys, count):
    units, ranking = choose(**keys)
    assert units == [unit for unit in UNITS if GATES[unit] < count / 30]
    assert [row["layer"] for row in ranking.gates if row["converted"]] == [
        str(unit.layer) for unit in units
    ]
    counts = [row["count"] for row in ranking.curve]
    assert (
        {0, count} <= set(counts) and len(counts) < 7 if "perplexity_rise" in keys else not counts
    )


def test_a_rise_that_no_layer_fits_is_refused():
    cheapest = min(GATES, key=GATES.get).layer
    with pytest.raises(UserError, match=rf"{cheapest}, raises the perplexity by 0\.01"):
        choose(perplexity_rise=0.001)


def test_the_map_marks_the_converted_heads_also_beside_a_layer_that_is_chosen_whole(tmp_path):
    gates = {Unit("decoder", 0, 0): 0.9, Unit("decoder", 0, 1): 0.1, Unit("decoder", 1): 0.25}
    caches = Caches(4, dict(zip(gates, [1, 1, 2], strict=True)))
    _, ranking = rank(gates, ConvertConfig(cache_share=0.3), caches, None, "local_gated")
    assert [line.split() for line in map_of_gates(ranking).splitlines()[2:]] == [
        ["decoder:0", "0.90", "*0.10"],
        ["decoder:1", "*0.25"],
    ]
    write_ranking(ranking, epath.Path(tmp_path))
    assert list(csv.reader((tmp_path / "gates.csv").read_text().splitlines()))[2:] == [
        ["decoder:0", "1", "0.1", "True"],
        ["decoder:1", "", "0.25", "True"],
    ]
    assert (tmp_path / "gates.png").stat().st_size
