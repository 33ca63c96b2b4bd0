"""Runs each script in `examples/` for fewer steps, which must still be enough to learn."""

import runpy
from pathlib import Path

import pytest

from synth_flax.synthesizers.registry import VARIANTS

EXAMPLES = Path(__file__).parent.parent / "examples"
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("devices")]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    VARIANTS.pop("fading", None)


def run(name, *arguments):
    return runpy.run_path(EXAMPLES / f"{name}.py")["main"](*arguments)


def test_own_variant():
    losses = run("own_variant", 10, ["random"])
    # A guess among the 256 bytes has a loss of 5.5.
    assert list(losses) == ["fading", "random"] and max(losses.values()) < 5


def test_own_training_loop():
    assert run("own_training_loop", 10) < 4.5


def test_nnx_model():
    assert run("nnx_model", 60) > 0.9


def test_digits():
    assert run("digits", 50) > 0.4
