"""Times compiled functions fairly: warmed, synchronised, and taking turns."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Case:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Timing:
    compile_seconds: float
    seconds: list[float]
    scratch_bytes: int

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def time_interleaved(cases: Mapping[str, Case], repeats: int) -> dict[str, Timing]:
    """Each round runs every case once, so that a machine's drift falls on all of them alike."""
    programs, timings = {}, {}
    for name, case in cases.items():
        started = time.perf_counter()
        programs[name] = program = jax.jit(case.function).lower(*case.arguments).compile()
        memory: Any = program.memory_analysis()
        timings[name] = Timing(time.perf_counter() - started, [], memory.temp_size_in_bytes)
        jax.block_until_ready(program(*case.arguments))
    for _ in range(repeats):
        for name, case in cases.items():
            started = time.perf_counter()
            jax.block_until_ready(programs[name](*case.arguments))
            timings[name].seconds.append(time.perf_counter() - started)
    return timings
