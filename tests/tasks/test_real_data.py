import pytest

from tests.tasks.reading import make_task, read_examples

# The benchmarks' published sizes, except for samples and slices.
BENCHMARK_FILES = {
    "glue/cola": {"CoLA/train.tsv": 8551, "CoLA/dev.tsv": 1043},
    "glue/sst2": {"SST-2/train.tsv.gz": 67349, "SST-2/dev.tsv": 872},
    "glue/mrpc": {"MRPC/train.tsv": 3668, "MRPC/dev.tsv": 408},
    "glue/qqp": {"QQP/train_slice.tsv.gz": 23496},
    "glue/stsb": {"STS-B/train.tsv": 5749, "STS-B/dev.tsv": 1500},
    "glue/mnli": {"MNLI/train_slice.tsv": 480},
    "glue/qnli": {"QNLI/train_slice.tsv": 320, "QNLI/dev.tsv.gz": 5463},
    "glue/rte": {"RTE/train.tsv": 2490, "RTE/dev.tsv": 277},
    "glue/wnli": {"WNLI/train.tsv": 635, "WNLI/dev.tsv": 71},
    "super_glue/boolq": {"BoolQ/train.jsonl": 32, "BoolQ/val.jsonl.gz": 3270},
    "super_glue/cb": {"CB/train.jsonl": 32, "CB/val.jsonl": 56},
    "super_glue/copa": {"COPA/train.jsonl": 32, "COPA/val.jsonl": 100},
    "super_glue/multirc": {"MultiRC/train.jsonl": 154, "MultiRC/val.jsonl": 4848},
    "super_glue/record": {"ReCoRD/train.jsonl": 32, "ReCoRD/dev32.jsonl": 32},
    "super_glue/rte": {"RTE/train.jsonl": 32, "RTE/val.jsonl": 277},
    "super_glue/wic": {"WiC/train.jsonl": 32, "WiC/val.jsonl": 638},
    "super_glue/wsc": {"WSC/train.jsonl": 32, "WSC/dev32.jsonl": 32, "WSC/val.jsonl": 104},
}
CNN_COLUMNS = {"source_column": "article", "target_column": "highlights"}
AG_COLUMNS = {"columns": ("label", "title", "text")}


def perfect_prediction(name, example):
    if name == "glue/stsb":
        return str(example.details)
    return "nobody" if name == "super_glue/wsc" and not example.details else example.target


@pytest.mark.parametrize("name", BENCHMARK_FILES)
def test_benchmark_files(name, shared_data):
    task, folder = make_task(name), shared_data / name.partition("/")[0].replace("_", "")
    for file, count in BENCHMARK_FILES[name].items():
        examples = read_examples(task, folder / file)
        assert len(examples) == count
        examples = examples[:2000]
        metrics = task.metrics([perfect_prediction(name, e) for e in examples], examples)
        assert metrics == pytest.approx(dict.fromkeys(metrics, 100))


def test_multirc_groups_answers_into_its_953_questions(shared_data):
    task = make_task("super_glue/multirc", root=str(shared_data))
    examples = read_examples(task, task.default_source(training=False))
    predictions = ["neither"] + [example.target for example in examples[1:]]
    assert task.metrics(predictions, examples)["exact_match"] == pytest.approx(100 * 952 / 953)


@pytest.mark.parametrize(
    ("name", "files", "data", "count"),
    [
        ("translation", "multi30k/train.en.gz multi30k/train.de.gz", {}, 29000),
        ("translation", "multi30k/val.en.gz multi30k/val.fr.gz", {}, 1014),
        ("translation", "wmt14/*.en wmt14/*.de", {}, 500),
        ("summarization", "cnn_dailymail/validation_1000.csv.gz", CNN_COLUMNS, 1000),
        ("dialogue", "personachat/valid_self_original_no_cands.txt.gz", {}, 7801),
        ("classification", "ag_news/test.csv.gz", AG_COLUMNS, 7600),
        ("classification", "ag_news/train_head.csv", AG_COLUMNS, 581),
        ("classification", "ag_news/train_sample.tsv.gz", {"columns": ("text", "label")}, 10001),
    ],
)
def test_general_files(name, files, data, count, shared_data):
    task = make_task(name, **data)
    examples = read_examples(task, ",".join(str(shared_data / file) for file in files.split()))
    assert len(examples) == count
    metrics = task.metrics([example.target for example in examples[:50]], examples[:50])
    general = ("accuracy", "bleu", "bleu1", "bleu4", "rouge1", "rouge2", "rougeL")
    keys = getattr(task, "headline", [key for key in general if key in metrics])
    assert keys and [metrics[key] for key in keys] == pytest.approx([100] * len(keys))


@pytest.mark.parametrize("name", ["language_modeling", "span_corruption"])
def test_running_text_loses_nothing(name, shared_data):
    examples = read_examples(make_task(name), shared_data / "tiny_shakespeare/input.txt.gz")
    assert sum(len(example.source) for example in examples) == 1_115_394
