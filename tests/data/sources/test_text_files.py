import gzip
import random
import tracemalloc

import pytest

from synth_flax.data.config import DataConfig
from synth_flax.data.records import Layout
from synth_flax.data.sources import lines, text_files
from synth_flax.data.sources.resolve import open_source

RUNNING = Layout(("text",), text_files="running_text")
PAIR = Layout(("source",), optional=("target",))
DIALOGUE = Layout(("persona", "turns"), text_files="parlai")


@pytest.mark.parametrize("seed", range(30))
def test_stretches_join_to_the_text(seed, write, fields, monkeypatch):
    monkeypatch.setattr(lines, "STRETCH_CHARACTERS", 3)
    rng = random.Random(seed)
    text = "a" + "".join(rng.choices("a語 \r\r\n\ufeff", k=rng.randrange(200)))
    path = write("a.txt", rng.choice(["", "\ufeff"]) + text)
    stretches = [record["text"] for record in fields(path, RUNNING)]
    assert "".join(stretches) == text.replace("\r\n", "\n")
    assert all(0 < len(stretch) <= 7 for stretch in stretches)


def test_stretches_end_at_line_ends_and_know_their_line(write, records):
    path = write("a.txt", ("x" * 99 + "\n") * 1000)
    first, second = records(path, RUNNING)
    assert first.fields["text"] == ("x" * 99 + "\n") * 656
    assert second.origin == f"{path}, line 657"


def test_wrong_encoding_in_running_text_gives_the_line(write, refusal):
    path = write("a.txt", b"fine\n" * 20_000 + b"caf\xe9\n")
    assert f"{path}, line 20001: not valid UTF-8" in refusal(path, RUNNING)


def test_lines_end_at_newlines_only(write, fields):
    path = write("a.txt", "\ufeffa\u2028b\x85c\rd\r\n\n e ")
    assert fields(path) == [{"text": "a\u2028b\x85c\rd"}, {"text": " e "}]


def test_a_line_past_the_limit_is_refused(write, refusal, monkeypatch):
    monkeypatch.setattr(lines, "MAX_RECORD_CHARACTERS", 10)
    assert "line 2: the line reaches the limit" in refusal(write("a.txt", "a\n" + "b" * 30))


def test_a_file_whose_lines_end_in_cr_is_not_one_long_line(write, refusal):
    assert "its lines end in CR alone" in refusal(write("a.txt", "a\rb\r"))


def test_a_dialogue_has_the_limit_of_a_line(write, refusal, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_RECORD_CHARACTERS", 20)
    path = write("a.txt", "1 a\tb\n" * 9 + "2 a\tb\n" * 9)
    assert "line 9: the dialogue reaches the limit" in refusal(path, DIALOGUE)


def test_aligned_files(write, fields):
    english = write("a.en", "a\u2028b\n\nc")
    german = write("a.de.gz", gzip.compress(b"x\ry\r\n\r\n\r\n\r\n"))
    assert fields(f"{english},{german}", PAIR) == [
        {"source": "a\u2028b", "target": "x\ry"},
        {"source": "c", "target": ""},
    ]


def test_aligned_files_of_different_lengths(write, refusal):
    short, long = write("a.en", "a\nb\n"), write("a.de", "a\nb\nc\nd\ne")
    assert f"{short} has 2 lines but {long} has 5" in refusal(f"{short},{long}", PAIR)
    assert f"{long} has 5 lines but {short} has 2" in refusal(f"{long},{short}", PAIR)


def test_dialogues(write, fields):
    path = write(
        "a.txt",
        "1 your persona: i sail.\n2 partner's persona: i row.\n3 hi\thello\t\tno|hello\n"
        "4 well?\tyes\n1 again\tsure\n",
    )
    assert fields(path, DIALOGUE) == [
        {"persona": ["i sail."], "turns": [("hi", "hello"), ("well?", "yes")]},
        {"persona": [], "turns": [("again", "sure")]},
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [("hi\tho", "start with a number"), ("2 hi ho", "no tab"), ("1 your persona: a", "no turns")],
)
def test_broken_dialogues(line, message, write, refusal):
    found = refusal(write("a.txt", f"1 a\tb\n{line}\n"), DIALOGUE)
    assert "line 2" in found and message in found


@pytest.mark.parametrize(
    ("name", "head", "row"),
    [("a.txt", "", "%s "), ("a.csv", "text\n", "%s\n"), ("a.jsonl", "", '{"text": "%s"}\n')],
)
def test_memory_does_not_grow_with_the_file(name, head, row, write):
    path = write(name + ".gz", gzip.compress((head + row % ("x" * 4000) * 2500).encode(), 1))
    (part,) = open_source(str(path), RUNNING, DataConfig())
    tracemalloc.start()
    characters = sum(len(record.fields["text"]) for record in part.read())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert characters >= 10_000_000 and peak < 2_000_000


def test_python_manual_has_no_repeated_paragraph(fields):
    text = "".join(record["text"] for record in fields("builtin:python_manual", RUNNING))
    paragraphs = text.split("\n\n")
    assert len(text) > 200_000 and len(set(paragraphs)) == len(paragraphs)
