"""The `parallel` section of a config."""

import dataclasses
import math
from typing import Literal

from synth_flax.errors import UserError
from synth_flax.settings.ranges import Count, Natural


@dataclasses.dataclass(frozen=True)
class ParallelConfig:
    mode: Literal["mesh", "pmap"] = "mesh"
    fsdp: Count | Literal["all"] = 1
    tensor: Count = 1

    detect_cluster: bool = False
    coordinator: str | None = None
    num_processes: Count | None = None
    process_id: Natural | None = None

    compilation_cache: str | None = None

    def __post_init__(self) -> None:
        if self.mode == "pmap" and (self.fsdp not in (1, "all") or self.tensor != 1):
            raise UserError("parallel.mode=pmap copies the model: it takes no fsdp or tensor axis")
        if (self.process_id or 0) >= (self.num_processes or math.inf):
            raise UserError("parallel.process_id counts from 0, and must be below .num_processes")
        given = [x is not None for x in (self.coordinator, self.num_processes, self.process_id)]
        if any(given) and not all(given) and not self.detect_cluster:
            raise UserError(
                "set parallel.coordinator, .num_processes and .process_id together, "
                "or parallel.detect_cluster=true"
            )
