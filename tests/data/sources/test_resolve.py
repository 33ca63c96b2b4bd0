import gzip
import os
import pickle

import pytest

from synth_flax.data.config import DataConfig
from synth_flax.data.records import Layout
from synth_flax.data.sources.resolve import absolute_source, open_source
from synth_flax.errors import UserError

RUNNING = Layout(("text",), text_files="running_text")
PAIR = Layout(("source", "target"))
ZIPPED = gzip.compress(bytes(range(32, 127)) * 50)


def test_a_glob_gives_sorted_parts_that_can_be_pickled(write, tmp_path):
    for name, content in [("b.txt", "2"), ("c.csv", "text\n3"), ("a.txt", "1"), ("d/e.txt", "4")]:
        write(name, content)
    parts = pickle.loads(pickle.dumps(open_source(f"{tmp_path}/*", RUNNING, DataConfig())))
    assert [next(part.read()).fields["text"] for part in parts] == ["1", "2", "3"]
    assert [part.running_text for part in parts] == [True, True, False]


def test_two_stars_match_folders_at_any_depth(write, fields, tmp_path):
    for name in ("b/c/d.txt", "a.txt", "b/c.txt", "b/e.md", ".hidden/f.txt"):
        write(name, name)
    for pattern in ("**/*.txt", "**/**/*.txt"):
        found = [row["text"] for row in fields(tmp_path / pattern)]
        assert found == ["a.txt", "b/c.txt", "b/c/d.txt"]


def test_identity_follows_the_file_and_how_it_is_read(write):
    path = write("a.txt", "abc")

    def identity(nanoseconds, **settings):
        os.utime(path, ns=(0, nanoseconds))
        return open_source(str(path), RUNNING, DataConfig(**settings))[0].identity

    first = identity(1000)
    assert first == identity(1000)
    assert first not in (identity(2000), identity(1000, encoding="cp1252"))
    path.write_text("abcd")
    assert first != identity(1000)


@pytest.mark.parametrize("folder", ["plain", "odd, [folder]"])
@pytest.mark.parametrize(
    ("source", "layout", "expected"),
    [
        ("a.en", RUNNING, {"text": "one"}),
        ("*.de", RUNNING, {"text": "eins"}),
        ("x,[1].txt", RUNNING, {"text": "odd"}),
        ("a.en,a.de", PAIR, {"source": "one", "target": "eins"}),
        ("*.en, *.de", PAIR, {"source": "one", "target": "eins"}),
        ("x,[1].txt,a.de", PAIR, {"source": "odd", "target": "eins"}),
    ],
)
def test_absolute_source_reads_the_same_from_elsewhere(
    folder, source, layout, expected, write, fields, tmp_path, monkeypatch
):
    for name, content in [("a.en", "one"), ("a.de", "eins"), ("x,[1].txt", "odd")]:
        write(f"{folder}/{name}", content)
    monkeypatch.chdir(tmp_path / folder)
    assert fields(source, layout) == [expected]
    saved = absolute_source(source)
    monkeypatch.chdir(tmp_path)
    assert fields(saved, layout) == [expected]


@pytest.mark.parametrize(
    "source", ["tfds:glue/cola:train[:1%]", "builtin:python_manual", "hf:a/b/*.en,hf:a/b/*.de"]
)
def test_named_sources_stay_as_they_are(source):
    assert absolute_source(source) == source


@pytest.mark.parametrize(
    ("source", "layout", "message"),
    [
        ("b.txt", RUNNING, "b.txt: no such file"),
        ("*.md", RUNNING, "no file matches"),
        ("pipe", RUNNING, "pipe is a pipe or a device"),
        ("a.txt,pipe", PAIR, "pipe is a pipe or a device"),
        (".", RUNNING, "is a directory"),
        ("a.txt,b.txt", PAIR, "/b.txt: no such file"),
        ("a.txt,a.txt", RUNNING, "use a glob"),
        ("a.csv,a.csv", PAIR, "use a glob"),
        ("a.txt", PAIR, "needs source, target"),
        ("a.XLSX", RUNNING, "can't read .xlsx files"),
        ("builtin:python", RUNNING, "did you mean 'builtin:python_manual'"),
        ("builtin:python_manual", PAIR, "is running text"),
    ],
)
def test_refused_on_opening(source, layout, message, write, tmp_path, monkeypatch):
    write("a.txt", "a"), write("a.csv", "a"), write("a.XLSX", "a")
    os.mkfifo(tmp_path / "pipe")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        open_source(source, layout, DataConfig())


def test_unknown_encoding(write, refusal):
    assert "unknown data.encoding 'ansi-ish'" in refusal(write("a.txt", "a"), encoding="ansi-ish")


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.tsv"])
@pytest.mark.parametrize("content", ["", "\ufeff"])
def test_empty_files(name, content, write, refusal):
    assert "the file is empty" in refusal(write(name, content), RUNNING)


@pytest.mark.parametrize(
    "content",
    [ZIPPED[:-20], b"not zipped", ZIPPED[:10] + b"\xff" * 30],
    ids=["cut", "plain", "garbled"],
)
def test_damaged_gz(content, write, refusal):
    assert "a.txt.gz: damaged .gz" in refusal(write("a.txt.gz", content), RUNNING)
