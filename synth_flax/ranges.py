"""Ranges for the numbers in config classes, which are checked when a config is read."""

import dataclasses
import math
from typing import Annotated


@dataclasses.dataclass(frozen=True)
class Range:
    description: str
    low: float
    high: float = math.inf
    low_included: bool = True
    high_included: bool = False

    def __contains__(self, number: float) -> bool:
        above = number >= self.low if self.low_included else number > self.low
        return above and (number <= self.high if self.high_included else number < self.high)


Count = Annotated[int, Range("at least 1", 1)]
Natural = Annotated[int, Range("at least 0", 0)]
Seed = Annotated[int, Range("from 0 to 2147483647", 0, 2**31)]
Positive = Annotated[float, Range("above 0", 0, low_included=False)]
NonNegative = Annotated[float, Range("at least 0", 0)]
Rate = Annotated[float, Range("at least 0 and below 1", 0, 1)]
Share = Annotated[float, Range("above 0 and at most 1", 0, 1, False, True)]
