import datetime

import numpy as np
import pytest

from synth_flax.data.encoding import Shape
from synth_flax.data.sources.json_files import store_rows
from synth_flax.data.tokenizers.base import ByteTokenizer
from synth_flax.errors import UserError
from synth_flax.tasks import evaluation_set
from synth_flax.tasks.datasets import Vocabulary
from tests.runs import write_rows
from tests.tasks.reading import make_sources

LABELLED, LIMITS = Vocabulary(ByteTokenizer(), ("0", "1")), Shape(16, 1)
ROWS = [{"id": n, "text": f"Café {n}", "label": n % 2} for n in range(30)]


def test_a_generator_of_numpy_values_trains_as_the_same_rows_in_a_file(tmp_path):
    rows = ({key: np.array(value)[()] for key, value in row.items()} for row in ROWS)
    stored = store_rows(rows, "train_data", tmp_path)
    assert stored == store_rows(ROWS, "train_data", tmp_path)
    assert stored != store_rows(ROWS[1:], "train_data", tmp_path)
    memory, file = (
        make_sources("classification", train=str(source)).training_set(LABELLED, LIMITS, 0)
        for source in (stored, write_rows(tmp_path / "a.jsonl", ROWS))
    )
    assert memory.digest == file.digest


@pytest.mark.parametrize("held", [0, 2**22], ids=["on disk", "in memory"])
@pytest.mark.parametrize("limit", [None, 2])
def test_other_columns_stay_with_their_examples(held, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation_set, "MOST_CHARACTERS_HELD", held)
    extra = {"day": datetime.date(2020, 5, 2), "gap": np.nan, "image": object(), "x": np.ones(1)}
    rows = [row | extra for row in ROWS]
    rows[1]["text"] = float("nan")
    source = store_rows(rows, "eval_data", tmp_path)
    sources = make_sources("classification", eval=source, skip_bad_rows=True, eval_limit=limit)
    data = sources.evaluation_set(LABELLED, LIMITS)
    plain = {"day": "2020-05-02", "gap": None, "image": {"type": "object"}, "x": [1.0]}
    for text, others in zip(data.texts, data.other_columns(), strict=True):
        assert others == {"id": int(text.source.split()[1]), **plain}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*ROWS[:2], {"text": np.nan, "label": 1}], r"row 3 \(index 2\): 'text' must be text"),
        ([*ROWS[:2], {"text": "a", "label": np.nan}], "row 3 .*: no 'label' to train on"),
        ([{"body": "a"}], "row 1 .*: no column 'text'; the columns are 'body'"),
        ([{"text": b"caf\xe9", "label": 1}], "row 1 .* lone surrogate"),
        (["text", "label"], "row 1 .* is a str, not a dict; .*to_dict"),
        ({"text": ["a"]}, "must be an iterable of dicts"),
        ("a.csv", "a file goes in data.train"),
        (iter(()), "has no rows"),
    ],
)
def test_a_message_names_the_row(rows, message, tmp_path):
    with pytest.raises(UserError, match=f"^train_data.*{message}"):
        make_sources("classification", train=store_rows(rows, "train_data", tmp_path)).labels()


def test_rows_that_were_saved_only_in_part_are_saved_again(tmp_path):
    store_rows(ROWS, "train_data", tmp_path)
    (file,) = tmp_path.iterdir()
    whole = file.read_bytes()
    file.write_bytes(whole[:10])
    store_rows(ROWS, "train_data", tmp_path)
    assert file.read_bytes() == whole
