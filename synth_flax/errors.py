"""Errors that a user can act on, which the command line prints without a traceback."""

import difflib
import re
from collections.abc import Collection

# XLA's words on a CPU, a GPU and a TPU. A bucket also says RESOURCE_EXHAUSTED, of its quota.
_NO_MEMORY = re.compile(r"[Oo]ut of memory|RESOURCE_EXHAUSTED.*(memory|allocat|reserve)")
MEMORY_ADVICE = (
    "lower train.batch_size (or raise train.accumulation), model.max_length, decode.beam_size "
    "or model.size, or set model.remat=true or parallel.fsdp"
)


class UserError(ValueError):
    """Bad input. The message names the cause in one line."""


class UnknownName(UserError):
    """`kind` says what the name should have named, such as a task."""

    kind: str


def require_known(kind: str, name: str, known: Collection[str]) -> None:
    """Refuses a name that is not among `known`, and offers the nearest one."""
    if name in known:
        return
    nearest = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.5)
    advice = f"did you mean '{nearest[0]}'?" if nearest else f"choose from {', '.join(known)}"
    error = UnknownName(f"unknown {kind} {name!r}; {advice}")
    error.kind = kind
    raise error


def explain(error: Exception) -> str | None:
    """One line for a fault of the input or of the machine, and None for a fault of the code."""
    if isinstance(error, UserError | OSError):
        return str(error)
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        cause = str(error).partition("\n")[0][:200]
        return f"out of memory{cause and f' ({cause})'}; {MEMORY_ADVICE}"
    return None


class Stopped(KeyboardInterrupt):
    """A signal stopped the run before its last step, and it was saved.

    It is a `KeyboardInterrupt` so that a caller's `except Exception` does not swallow the signal.
    """

    def __init__(self, step: int, signal_number: int) -> None:
        super().__init__(f"saved and stopped at step {step}; run the same command to resume")
        self.exit_code = 128 + signal_number
