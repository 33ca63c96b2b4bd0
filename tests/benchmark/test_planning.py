"""The real TPU compiler, in a process of its own."""

import importlib.util
import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("libtpu"), reason="needs the tpu extra"
)
SHRUNKEN = [
    "model.size=micro",
    "tokenizer.vocab_size=512",
    "train.batch_size=4",
    "model.num_heads=2",
]


def plan(*arguments):
    command = [
        sys.executable,
        "-m",
        "synth_flax",
        "plan",
        "pod_1b",
        *SHRUNKEN,
        *arguments,
        "--json",
    ]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def test_pallas_compiles_for_a_sharded_step():
    keys = ["model.attention=dense", "model.max_length=200", "parallel.tensor=2"]
    report = json.loads(plan("--topology", "v5e:2x2", *keys).stdout)
    assert report["mesh"] == "data 1, fsdp 2, tensor 2"
    assert report["flash_kernel"] and report["fits"]
    layer = 3 * 64 * 64 + 64 + 2 * 200 * 33 + 8 * 64 * 64 + 2 * 64
    assert report["parameters"] == 2 * layer + (512 + 200 + 1) * 64
    assert report["state_gib_per_chip"] < report["memory_gib_per_chip"] < 1


def test_a_step_that_is_too_large_is_reported():
    keys = ["model.max_length=4096", "model.num_layers=64", "parallel.mode=pmap"]
    report = json.loads(plan("--topology", "v5e:2x2", *keys).stdout)
    assert not report["fits"] and not report["flash_kernel"]
    assert report["memory_gib_per_chip"] > report["state_gib_per_chip"] > 16


def test_an_unknown_topology_is_refused():
    result = plan("--topology", "v99:2x2")
    assert result.returncode == 1
    assert "no TPU topology 'v99:2x2'" in result.stderr and "Traceback" not in result.stderr
