"""A model with global and local heads, from training to an export."""

import numpy as np
import pytest

import synth_flax
from synth_flax.analysis.inspecting import Texts, _read_attention
from synth_flax.runtime.kernel_trials import trials_for
from tests.runs import SMALL, logged, small_config, write_text

MIXED = ("model.attention=dot_product|local_gated", "model.window=2,4", "model.sinks=1")


def test_a_fine_tune_into_mixed_heads_trains_exports_decodes_and_is_inspected(tmp_path, devices):
    keys = [*SMALL, f"data.train={write_text(tmp_path / 'text.txt')}"]
    synth_flax.train("demo", [*keys, "model.attention=dot_product", "train.steps=0", "workdir=a"])
    devices(2)
    tuning = ["init_from=a", "lora.rank=2", "optimizer.name=muon", "parallel.tensor=2"]
    trained = synth_flax.train("demo", [*keys, *MIXED, *tuning, "workdir=b"])
    losses = [loss for _, loss in logged("b")]
    assert losses[-1] < losses[0]

    devices(1)
    trained.save("exported")
    model = synth_flax.load("exported")
    assert model.config.model.window == (2, 4)
    options = {"max_new_tokens": 6, "beam_size": 2, "temperature": 0}
    assert model.generate(["red cat"], **options) == trained.generate(["red cat"], **options)

    found = _read_attention("exported", model, Texts(["red cat"], (), None, 1))
    _, (global_head, local_head) = found.first_maps["decoder:0"]
    assert np.count_nonzero(global_head[-1]) == 7 and np.count_nonzero(local_head[-1]) == 3
    # The histogram leaves out the pairs that a head does not see.
    assert found.histograms["decoder:0"].counts.sum() == 28 + (1 + 2 + 5 * 3)
    assert found.histograms["decoder:0"].total == pytest.approx(2 * 7)


def test_the_kernels_are_tried_with_each_groups_own_heads_and_window():
    trials = trials_for(small_config("run", "text.txt", *MIXED))
    local = {(x.model.num_heads, x.window) for x in trials if x.variant == "local_gated"}
    assert local == {(1, 2), (1, 4)}
