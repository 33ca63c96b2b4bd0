"""What a conversion reuses, what it goes on with, and what it may replace."""

import dataclasses
import json
import types

import numpy as np
import pytest

from synth_flax.conversion import converting
from synth_flax.conversion.destination import Destination
from synth_flax.conversion.request import Request
from synth_flax.pretrained.locate import open_model
from tests.runs import TINY_GPT2, write_text

pytestmark = pytest.mark.usefixtures("devices")
TEACHER = str(TINY_GPT2)


def test_a_work_folder_is_reused_only_for_the_same_work(tmp_path):
    def is_computed(*keys, checksum=0, text="a", **teacher):
        keys = ["model.attention=local_dense", f"convert.work_folder={tmp_path}", *keys]
        request = Request.read(open_model(TEACHER), TEACHER, "out", keys)
        teacher = dataclasses.replace(request.teacher, **teacher)
        request, data = dataclasses.replace(request, teacher=teacher), types.SimpleNamespace()
        data.record, calls = text, []
        destination = Destination(request, data, checksum, None, False)
        destination.remembered("layer", np.zeros(1), lambda: calls.append(1) or np.ones(1))
        return bool(calls)

    assert is_computed() and is_computed(checksum=1) and is_computed(text="b")
    assert is_computed(attention=("local_dot_product",))
    assert is_computed(attention=("local_dot_product",), window=2)
    for key in "seed=1", "model.window=2", "data.retrieval_share=0", "data.mqar.pairs=2":
        assert is_computed(key)
    for key in "convert.count=1", "train.steps=3", "train.batch_size=3", "data.eval_limit=1":
        assert not is_computed(key)
