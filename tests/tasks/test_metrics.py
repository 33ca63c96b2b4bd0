import math
import random

import pytest

from synth_flax.tasks.task import Example
from tests.tasks.reading import make_task


def score(name, predictions, targets, details=None):
    details = details or [None] * len(targets)
    examples = [Example("", *pair) for pair in zip(targets, details, strict=True)]
    return make_task(name).metrics(predictions, examples)


@pytest.mark.parametrize("seed", range(5))
def test_binary_scores_follow_the_confusion_matrix(seed):
    rng = random.Random(seed)
    tp, tn, fp, fn = (rng.randint(1, 9) for _ in range(4))

    def scores(name):
        no, yes = make_task(name).label_names
        pairs = [(yes, yes)] * tp + [(f" {no}", no)] * tn
        # An answer outside the label set is as wrong as the other label.
        pairs += [(rng.choice([yes, "?"]), no) for _ in range(fp)]
        pairs += [(rng.choice([no, "?"]), yes) for _ in range(fn)]
        return score(name, *zip(*pairs, strict=True))

    accuracy = 100 * (tp + tn) / (tp + tn + fp + fn)
    f1 = 200 * tp / (2 * tp + fp + fn)
    matthews = 100 * (tp * tn - fp * fn) / math.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))
    assert scores("glue/cola") == pytest.approx({"accuracy": accuracy, "matthews": matthews})
    assert scores("glue/mrpc") == pytest.approx({"accuracy": accuracy, "f1": f1})
    assert scores("glue/qqp") == pytest.approx({"accuracy": accuracy, "f1": f1})


def test_macro_f1():
    metrics = score("classification", list("aaab"), list("aabb"))
    assert metrics == pytest.approx({"accuracy": 75, "macro_f1": 100 * (4 / 5 + 2 / 3) / 2})
    targets = ["entailment", "entailment", "neutral", "contradiction"]
    metrics = score("super_glue/cb", ["entailment", "?", "neutral", "neutral"], targets)
    assert metrics == pytest.approx({"accuracy": 50, "macro_f1": 100 * (2 / 3 + 2 / 3 + 0) / 3})


@pytest.mark.parametrize("invalid", ["many", "nan", "inf", "7"])
def test_stsb_correlates_with_the_exact_ratings(invalid):
    metrics = score("glue/stsb", [invalid, "4.0", "3.0"], ["0.0"] * 3, [1.0, 2.0, 3.0])
    # The predictions are -1, 4 and 3: deviations of -3, 2 and 1 against -1, 0 and 1.
    assert metrics == pytest.approx({"pearson": 100 * 4 / math.sqrt(14 * 2), "spearman": 50})


def test_multirc_scores_answers_and_whole_questions():
    targets, questions = ["True", "False", "True", "False"], [[0, 0], [0, 0], [1, 0], [1, 0]]
    metrics = score("super_glue/multirc", ["True", "False", "True", "?"], targets, questions)
    assert metrics == pytest.approx({"f1a": 80, "exact_match": 50})


def test_record_takes_the_best_answer_after_normalising():
    answers = [["Ada", "The U.S."], ["Bo Lee Ray", "Cy"], ["Di"]]
    metrics = score("super_glue/record", ["us", "Lee", "Ed"], [a[0] for a in answers], answers)
    assert metrics == pytest.approx({"f1": 100 * (1 + 0.5 + 0) / 3, "exact_match": 100 / 3})


@pytest.mark.parametrize(
    ("prediction", "names_it"),
    [("Map", True), ("a torn old map", True), ("new map", False), ("Jo's old map", False)],
)
def test_wsc_compares_referents_loosely(prediction, names_it):
    for label in (True, False):
        metrics = score("super_glue/wsc", [prediction], ["the old map"], [label])
        assert metrics == {"accuracy": 100 * (label == names_it)}


def test_bleu_and_its_signature():
    metrics = score("translation", ["a b c d x."], ["a b c d e f."])
    precisions = 5 / 6 * 3 / 5 * 2 / 4 * 1 / 3
    assert metrics["bleu"] == pytest.approx(100 * math.exp(1 - 7 / 6) * precisions**0.25)
    assert "case:mixed|eff:no|tok:13a|smooth:exp" in metrics["bleu_signature"]


def test_bleu_counts_characters_where_there_are_no_spaces():
    metrics = score("translation", ["我们喜欢茶"], ["我们喜欢水"])
    assert metrics["bleu"] == pytest.approx(100 * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25)
    assert "tok:char" in metrics["bleu_signature"]


def test_rouge_equals_the_library_on_ascii():
    from rouge_score.rouge_scorer import RougeScorer

    rng, kinds = random.Random(0), ["rouge1", "rouge2", "rougeL", "rougeLsum"]
    words = ["Runs", "running", "cat's", "cats", "3,000", "x_y", "(the)", "well-fed", "end.\n"]
    scorer = RougeScorer(kinds, use_stemmer=True)
    for _ in range(20):
        prediction, target = (" ".join(rng.choices(words, k=12)) for _ in range(2))
        expected = {k: 100 * v.fmeasure for k, v in scorer.score(target, prediction).items()}
        on_one_line = prediction.replace("\n", "")
        assert score("summarization", [on_one_line], [target]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("prediction", "target"),
    [
        ("Кот спит дома", "кот спит тут"),
        ("बिल्ली सोती है", "बिल्ली सोती थी"),
        ("我喝茶", "我喝水"),
        ("sehr schön süß", "sehr schön saß"),
    ],
)
def test_rouge_works_in_any_script(prediction, target):
    metrics = score("summarization", [prediction], [target])
    assert [metrics["rouge1"], metrics["rouge2"]] == pytest.approx([200 / 3, 50])


def test_dialogue_metrics_equal_those_of_pycocoevalcap():
    pairs = [
        ("i keep three bees on the roof .", "i keep bees on the roof of my flat ."),
        ("tea tea tea tea", "i like tea , do you ?"),
        ("do you like to row ?", "do you like to row ?"),
        ("no", "my sister mends old clocks for a living ."),
    ]
    # From version 1.2's Bleu, Rouge and Cider, times 100.
    expected = {"bleu1": 37.172826, "bleu4": 28.244210, "rougeL": 48.394886, "cider": 360.319400}
    assert score("dialogue", *zip(*pairs, strict=True)) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["translation", "summarization", "dialogue", "classification"])
def test_empty_predictions_score_zero(name):
    for metrics in (score(name, ["", ""], ["a b", "c d"]), score(name, [], [])):
        metrics.pop("bleu_signature", None)
        assert set(metrics.values()) == {0}
