"""Errors that a user can act on, which the command line prints without a traceback."""

import difflib
from collections.abc import Collection


class UserError(ValueError):
    """Bad input. The message names the cause in one line."""


def require_known(kind: str, name: str, known: Collection[str]) -> None:
    """Refuses a name that is not among `known`, and offers the nearest one."""
    if name in known:
        return
    nearest = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.5)
    advice = f"did you mean '{nearest[0]}'?" if nearest else f"choose from {', '.join(known)}"
    raise UserError(f"unknown {kind} {name!r}; {advice}")


class Stopped(Exception):
    """A signal stopped the run before its last step, and it was saved."""

    def __init__(self, step: int, signal_number: int) -> None:
        super().__init__(f"saved and stopped at step {step}; run the same command to resume")
        self.exit_code = 128 + signal_number
