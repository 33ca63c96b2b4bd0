import pytest

from synth_flax.data.records import Layout

COLA = Layout(("sentence", "label"), headerless=("id", "label", "note", "sentence"), quoted=False)
MRPC = Layout(
    ("text", "label"), aliases={"text": ("#1 String",), "label": ("Quality",)}, quoted=False
)


@pytest.mark.parametrize(
    ("source", "layout", "count"),
    [
        ("glue/CoLA/train.tsv", COLA, 8551),
        ("glue/MRPC/train.tsv", MRPC, 3668),
        ("glue/STS-B/dev.tsv", Layout(("sentence1", "score"), quoted=False), 1500),
        ("superglue/BoolQ/val.jsonl.gz", Layout(("question", "passage", "label")), 3270),
        ("ag_news/test.csv.gz", Layout(("text",), headerless=("label", "title", "text")), 7600),
        ("ag_news/train_sample.tsv.gz", Layout(("text",), headerless=("text", "label")), 10_001),
        ("cnn_dailymail/*.csv.gz", Layout(("article", "highlights")), 1000),
        ("personachat/*.txt.gz", Layout(("persona", "turns"), text_files="parlai"), 1000),
        ("multi30k/train.en.gz,multi30k/train.de.gz", Layout(("source", "target")), 29_000),
    ],
)
def test_published_counts(source, layout, count, shared_data, records, monkeypatch):
    monkeypatch.chdir(shared_data)
    assert len(records(source, layout)) == count


def test_running_text_is_whole(shared_data, fields):
    layout = Layout(("text",), text_files="running_text")
    stretches = fields(shared_data / "tiny_shakespeare/input.txt.gz", layout)
    assert sum(len(stretch["text"]) for stretch in stretches) == 1_115_394
