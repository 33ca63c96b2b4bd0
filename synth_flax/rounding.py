"""Writes measured numbers for people, without the digits that are only noise."""

import math

LARGEST_WRITTEN_OUT = 1e12


def decimals_for(value: float, digits: int) -> int:
    """How many decimals keep that many significant digits. It is negative for tens and above."""
    if not value or not math.isfinite(value):
        return 0
    return digits - 1 - int(f"{value:.{digits - 1}e}".partition("e")[2])


def rounded(value: float, decimals: int) -> str:
    if abs(value) >= LARGEST_WRITTEN_OUT:
        return f"{value:.2e}"
    return f"{round(value, decimals):z,.{max(decimals, 0)}f}"


def significant(value: float, digits: int = 3) -> str:
    return rounded(value, decimals_for(value, digits))


def decimals_for_spread(spread: float) -> int:
    """Down to the spread's first digit, or to its second if the first is 1 or 2."""
    return decimals_for(spread, 2 if f"{spread:.1e}"[0] in "12" else 1)
