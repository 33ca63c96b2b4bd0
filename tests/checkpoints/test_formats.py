"""Runs saved in each released format still open, score and resume as they did."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import synth_flax
from synth_flax.errors import UserError
from synth_flax.training.configuring import read_config
from synth_flax.training.trainer import train
from tests.runs import logged

pytestmark = pytest.mark.usefixtures("devices")
FIXTURES = Path(__file__).parents[1] / "fixtures"
RUNS = sorted(path.parent for path in FIXTURES.glob("format_*/*/expected.json"))


@pytest.mark.parametrize("fixture", RUNS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_saved_run_opens_and_resumes(fixture, tmp_path):
    run = shutil.copytree(fixture, tmp_path / "run")
    expected = json.loads((run / "expected.json").read_text("utf-8"))
    keys = [f"data.train={next(run.glob('data.*'))}", f"workdir={run}"]
    model = synth_flax.load(run, keys)
    assert model.generate(expected["prompts"]) == expected["outputs"]
    assert model.evaluate()["loss"] == pytest.approx(expected["eval_loss"], abs=1e-4)
    train(read_config(str(run / "config.yaml"), keys))
    np.testing.assert_allclose(logged(run), expected["later_losses"], atol=1e-3)


def test_a_later_format_and_a_damaged_checkpoint_are_named(tmp_path):
    run = shutil.copytree(RUNS[0], tmp_path / "run")
    (checkpoint,) = (run / "checkpoints").iterdir()
    shutil.rmtree(checkpoint / "variables" / "ocdbt.process_0")
    with pytest.raises(UserError, match=f"cannot read {checkpoint}"):
        synth_flax.load(run)
    record = checkpoint / "run" / "metadata"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        synth_flax.load(run)
