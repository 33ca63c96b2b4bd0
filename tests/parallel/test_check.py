"""`check`, and the check at start-up, with kernels that are right and that are planted wrong."""

import functools

import jax
import jax.numpy as jnp
import pytest
from click.testing import CliRunner

from synth_flax import mesh_axes
from synth_flax.attention import attend, flash
from synth_flax.cli.check import check
from synth_flax.config.building import read_config
from synth_flax.experiment import checking, kernel_check
from synth_flax.experiment.trainer import Trainer
from synth_flax.runs.folder import claimed
from synth_flax.synthesizers.registry import VARIANTS
from tests.runs import small_config, snapshot, write_text

over_xla = functools.partial(flash.attend_with_cudnn, implementation="xla")
HALF = ["model.dtype=bfloat16", "model.attention=dot_product", "model.size=micro"]


def ignores_padding(operands, values, mask):
    return over_xla(operands, values, mask.replace(valid=None))


def has_no_gradient_for_keys(operands, values, mask):
    return over_xla(operands._replace(keys=jax.lax.stop_gradient(operands.keys)), values, mask)


def gives_nan(operands, values, mask):
    return over_xla(operands, values, mask).at[0, 0, -1, 0].set(jnp.nan)


def is_refused(operands, values, mask):
    raise RuntimeError("cuDNN is not detected.")


@pytest.fixture
def plant(monkeypatch):
    """Makes this machine a GPU with small blocks, whose cuDNN is the given function."""
    monkeypatch.setattr(mesh_axes, "target_platform", lambda: "gpu")
    monkeypatch.setattr(attend, "ACCELERATOR_BLOCK", 64)
    return functools.partial(monkeypatch.setattr, flash, "attend_with_cudnn")


def run_check(*keys):
    result = CliRunner().invoke(check, list(keys), catch_exceptions=False)
    rows = {line.split("  ")[0]: line for line in result.stdout.splitlines()[1:]}
    return result, rows


@pytest.fixture
def only_dot_product(monkeypatch):
    monkeypatch.setattr(checking, "VARIANTS", ["dot_product"])


@pytest.mark.pod
def test_every_variant_passes_and_a_run_in_the_workdir_is_untouched(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("a run's")
    with claimed(str(tmp_path), None):
        before = snapshot(tmp_path), sorted(tmp_path.rglob("*"))
        result, rows = run_check(f"workdir={tmp_path}", "model.size=micro", "parallel.fsdp=2")
        assert (snapshot(tmp_path), sorted(tmp_path.rglob("*"))) == before
    assert result.exit_code == 0, result.output
    assert list(rows) == ["hosts", "workdir", *(f"{name}, xla" for name in VARIANTS)]
    assert "8 × cpu on 1 host; data 4, fsdp 2, tensor 1" in rows["hosts"]


def test_every_fault_is_shown_and_fails_the_command(tmp_path, plant, only_dot_product):
    plant(ignores_padding)
    (tmp_path / "file").write_text("mine")
    result, rows = run_check(*HALF, f"workdir={tmp_path}/file/run", "parallel.fsdp=3")
    assert result.exit_code == 1 and "3 of 4 checks found a fault" in result.stderr
    assert "FAULT" in rows["hosts"] and "does not divide the 8 devices" in rows["hosts"]
    assert "FAULT" in rows["workdir"] and "Not a directory" in rows["workdir"]
    assert "wrong values for padded rows" in rows["dot_product, cudnn"]
    assert " ok " in rows["dot_product, xla"]


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setattr(checking, "check_kernels", lambda *_: [])


def test_a_new_workdir_is_not_left_behind(tmp_path, no_kernels):
    result, _ = run_check("pod_1b", f"workdir={tmp_path}/runs/new")
    assert result.exit_code == 0, result.output
    assert not any(tmp_path.iterdir())


@pytest.mark.pod
def test_a_bucket_is_left_as_it_was_and_a_refusal_is_a_fault(bucket, no_kernels):
    bucket.put("run/metrics.jsonl", b"a run's")
    result, _ = run_check(f"workdir={bucket.url('run')}")
    assert result.exit_code == 0, result.output
    bucket.fail("host_0", status=403)
    result, rows = run_check(f"workdir={bucket.url('run')}")
    assert result.exit_code == 1 and "FAULT" in rows["workdir"]
    assert bucket.names() == ["run/metrics.jsonl"]


def test_a_run_takes_a_right_cudnn_and_records_auto(tmp_path, plant, devices):
    plant(over_xla)
    trainer = Trainer(small_config(tmp_path / "run", write_text(tmp_path / "a.txt"), *HALF))
    assert trainer.step.network.config.kernel == "cudnn"
    assert trainer.record["config"]["model"]["kernel"] == "auto"


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (has_no_gradient_for_keys, "wrong gradients for causal rows"),
        (gives_nan, "wrong values for causal rows"),
        (is_refused, "RuntimeError: cuDNN is not detected."),
    ],
)
def test_auto_falls_back_from_a_wrong_cudnn_with_a_warning(
    plant, monkeypatch, caplog, kernel, cause
):
    plant(kernel)
    monkeypatch.setattr(kernel_check, "MASKS", ["causal"])
    assert kernel_check.with_checked_kernel(read_config("demo", HALF)).model.kernel == "xla"
    assert f"the cudnn kernel failed its check for dot_product ({cause})" in caplog.text


def test_a_fault_on_another_host_makes_this_one_fall_back(plant, monkeypatch, caplog):
    plant(over_xla)
    monkeypatch.setattr(kernel_check, "MASKS", ["causal"])
    wrong = [["dot_product", "cudnn", "wrong values for causal rows", 1.0, 1.0, 0.1]]
    monkeypatch.setattr(kernel_check, "gather", lambda own: [own, wrong])
    assert kernel_check.with_checked_kernel(read_config("demo", HALF)).model.kernel == "xla"
    assert "causal rows on host 1" in caplog.text


def test_a_tpu_falls_back_from_a_pallas_that_cannot_run(monkeypatch, caplog):
    monkeypatch.setattr(mesh_axes, "target_platform", lambda: "tpu")
    monkeypatch.setattr(kernel_check, "MASKS", ["causal"])
    assert kernel_check.with_checked_kernel(read_config("demo", HALF)).model.kernel == "xla"
    assert "the pallas kernel failed its check" in caplog.text


@pytest.mark.parametrize(
    "key", ["model.dtype=float32", "model.attention=random", "model.kernel=xla"]
)
def test_a_model_that_has_no_use_for_cudnn_is_left_alone(plant, monkeypatch, caplog, key):
    plant(is_refused)
    monkeypatch.setattr(kernel_check, "MASKS", ["causal"])
    config = read_config("demo", [*HALF, key])
    assert kernel_check.with_checked_kernel(config) == config and "kernel failed" not in caplog.text
