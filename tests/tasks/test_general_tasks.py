import pytest

from synth_flax.errors import UserError
from synth_flax.tasks.task import Example
from tests.tasks.reading import ORIGIN, examples_of, make_task, read_examples


@pytest.mark.parametrize("name", ["language_modeling", "span_corruption"])
def test_plain_text_keeps_white_space_and_skips_empty_records(name):
    assert examples_of(name, {"text": " \n"}) == [Example(" \n")]
    assert examples_of(name, {"text": ""}) == []


@pytest.mark.parametrize(
    ("label", "name"), [(1, "1"), (" 1 ", "1"), (0, "0"), (False, "false"), (None, None)]
)
def test_a_label_is_named_alike_in_json_and_csv(label, name):
    assert examples_of("classification", {"text": "hi", "label": label}) == [Example("hi", name)]


@pytest.mark.parametrize("name", ["translation", "summarization", "dialogue"])
def test_pairs_come_from_named_columns_and_may_lack_targets(name, tmp_path):
    task, path = make_task(name, source_column="in", target_column="out"), tmp_path / "pairs.csv"
    path.write_text("out,in\nja,yes\n")
    assert read_examples(task, path) == [Example("yes", "ja")]
    path.write_text("in\nyes\n")
    assert read_examples(task, path) == [Example("yes")]


def test_dialogue_gives_an_example_a_turn(tmp_path):
    path = tmp_path / "chat.txt"
    path.write_text(
        "1 your persona: i row.\n2 your persona: i knit.\n3 hi\thello\n4 busy ?\tvery\n1 yo\they\n"
    )
    assert read_examples(make_task("dialogue"), path) == [
        Example("persona: i row. i knit. partner: hi", "hello"),
        Example("persona: i row. i knit. partner: hi you: hello partner: busy ?", "very"),
        Example("partner: yo", "hey"),
    ]


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("language_modeling", {"text": None}, "'text' must be text"),
        ("classification", {"text": " ", "label": "a"}, "'text' is empty"),
        ("classification", {"text": 5, "label": "a"}, "'text' must be text"),
        ("classification", {"text": "hi", "label": " "}, "'label' is empty"),
        ("classification", {"text": "hi", "label": ["a\nb"] * 99}, "a name or a number"),
        ("classification", {"text": "hi", "label": float("nan")}, "a name or a number"),
        ("translation", {"source": "", "target": "ja"}, "'source' is empty"),
        ("summarization", {"source": "yes", "target": ""}, "'target' is empty"),
        ("summarization", {"source": "yes", "target": {}}, "'target' must be text"),
        ("dialogue", {"persona": [], "turns": [("hi", "yo"), ("so", "")]}, "turn 2 has an empty"),
    ],
)
def test_a_bad_record_is_refused_in_one_line_with_its_origin(name, fields, message):
    with pytest.raises(UserError, match=rf"^{ORIGIN}: .*{message}.{{0,100}}\Z"):
        examples_of(name, fields)
