import itertools

import jax.numpy as jnp
import pytest

from synth_flax.benchmark import timing
from synth_flax.benchmark.timing import Case, Footprint, Program, time_interleaved
from synth_flax.parallel import hardware


def noting(events, name, held=0, passing=0, error=None):
    """A program that notes what happens to it, and raises `error` in its second timed run."""

    def run():
        events.append(name)
        if error and events.count(name) == 3:
            raise error

    return Program(lambda: events.append(f"load {name}") or run, Footprint(held, passing))


def test_cases_take_turns_after_a_round_that_is_not_timed(monkeypatch):
    ticks, events = (n * n for n in itertools.count()), []
    monkeypatch.setattr(timing, "time", type("Clock", (), {"perf_counter": lambda: next(ticks)}))
    timings = time_interleaved({name: noting(events, name) for name in "ab"}, 3)
    assert events == ["load a", "load b", *"abababab"]
    assert timings["a"].seconds == [5, 13, 21] and timings["b"].median == 17


def test_a_plain_function_and_its_arguments_are_a_case():
    result = time_interleaved({"sine": Case(jnp.sin, (jnp.ones(3),))}, 2)["sine"]
    assert len(result.seconds) == 2 and result.median == sum(result.seconds) / 2


def test_a_carried_argument_is_donated_and_replaced():
    count = jnp.zeros(())
    run = Case(lambda n: (n + 1, n), (count,), carries=True, calls=3).compile().load()
    assert [run()[0].item(), run()[0].item()] == [3, 6] and count.is_deleted()


def test_what_does_not_fit_beside_the_others_is_never_loaded():
    events = []
    sizes = {"a": (10, 80), "too_large": (10, 90), "crowds_a_out": (20, 1), "b": (10, 80)}
    timings = time_interleaved({k: noting(events, k, *size) for k, size in sizes.items()}, 1, 100)
    assert events == ["load a", "load b", *"abab"]
    assert [name for name in timings if timings[name].shortage] == ["too_large", "crowds_a_out"]


def test_the_memory_to_make_the_arguments_counts():
    case = Case(jnp.sin, lambda: (jnp.sort(jnp.sin(jnp.arange(2.0**16)))[:1],))
    assert "MiB" in time_interleaved({"a": case}, 1, free_bytes=2**16)["a"].shortage


def test_running_out_midway_drops_that_case_and_other_errors_are_raised():
    events, error = [], RuntimeError("RESOURCE_EXHAUSTED: no room\nand details")
    timings = time_interleaved({"a": noting(events, "a", error=error), "b": noting(events, "b")}, 3)
    assert (timings["a"].shortage, timings["a"].seconds) == ("RESOURCE_EXHAUSTED: no room", [])
    assert len(timings["b"].seconds) == 3
    with pytest.raises(RuntimeError, match="a bug"):
        time_interleaved({"a": noting([], "a", error=RuntimeError("a bug"))}, 3)


@pytest.mark.parametrize(("limit", "free"), [("max", 8192), ("5000", 4000)])
def test_a_cpu_has_what_its_host_and_its_container_leave(monkeypatch, tmp_path, limit, free):
    (tmp_path / "meminfo").write_text("MemFree:    1 kB\nMemAvailable:    8 kB\n")
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 3000\nanon_thp 500\n")
    monkeypatch.setattr(hardware, "MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(hardware, "CGROUP", tmp_path)
    two_devices = [jnp.ones(()).device] * 2
    assert timing.free_bytes(two_devices) == timing.HOST_SHARE * free / 2
