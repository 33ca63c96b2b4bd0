"""Every family against what `tests/fixtures/hugging_face/make.py` recorded from `transformers`."""

import csv
import subprocess
import sys

import jax
import numpy as np
import pytest

import synth_flax
from tests.pretrained.folders import (
    FOLDERS,
    REFERENCES,
    TINY,
    assert_same_ids,
    assert_same_outputs,
    opened,
)

pytestmark = pytest.mark.usefixtures("devices")
SST_2 = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@pytest.mark.parametrize("name", TINY)
def test_a_tiny_model(name):
    model = opened(FOLDERS / name)
    assert_same_ids(model, REFERENCES[name])
    assert_same_outputs(model, REFERENCES[name], 1e-4)


@pytest.mark.real
@pytest.mark.parametrize("name", [name for name in REFERENCES if name not in TINY])
def test_a_real_model(name):
    model = opened(f"hf:{name}")
    assert_same_ids(model, REFERENCES[name])
    assert_same_outputs(model, REFERENCES[name], 1e-3)


def test_bfloat16_weights_stay_so_in_their_shards_and_give_the_same_outputs(devices):
    devices(2)
    overrides = ["model.param_dtype=bfloat16", "parallel.tensor=2"]
    model = synth_flax.load(FOLDERS / "tiny_mistral", overrides)
    assert {str(x.dtype) for x in jax.tree.leaves(model.variables)} == {"bfloat16"}
    assert model.variables["params"]["embedding"]["tokens"].addressable_data(0).shape == (155, 8)
    assert_same_outputs(model, REFERENCES["tiny_mistral"], 1e-4)


def test_distilbert_has_its_published_accuracy(shared_data):
    with (shared_data / "glue/SST-2/dev.tsv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    predicted = synth_flax.load(SST_2).generate([row["sentence"] for row in rows])
    truth = [("NEGATIVE", "POSITIVE")[int(row["label"])] for row in rows]
    assert (np.array(predicted) == truth).sum() == 794  # 91.06% of 872.


PEAK = """
import re, sys, jax, synth_flax

def kilobytes(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

synth_flax.load(sys.argv[1])  # So that imports and the runtime are not counted.
before = kilobytes("VmRSS")
model = synth_flax.load("hf:HuggingFaceTB/SmolLM2-135M", ["model.param_dtype=bfloat16"])
weights = sum(x.nbytes for x in jax.tree.leaves(model.variables))
print((kilobytes("VmHWM") - before) * 1024 / weights)
"""


@pytest.mark.real
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_loading_takes_little_more_memory_than_the_weights(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    command = [sys.executable, "-c", PEAK, FOLDERS / "tiny_llama"]
    assert 1 <= float(subprocess.check_output(command)) < 1.5
