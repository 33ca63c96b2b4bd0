"""An invented row for each benchmark task, in the original files' formats, and its T5 form."""

import json

from synth_flax.tasks.task import Example

A, B = '"Owls hunt, he said.', "Mice hide."
PAIR = {"sentence1": A, "sentence2": B}
PAIR_FORM = f"sentence1: {A} sentence2: {B}"
NLI = {"premise": A, "hypothesis": B}
NLI_FORM = f"hypothesis: {B} premise: {A}"
MNLI_ROW = {"index": 0, **PAIR, "label1": "entailment", "gold_label": "neutral"}
STORY = "Ada met Bo\n@highlight\nAda left!\n@highlight\nBo stayed"
STORY_FORM = "entities: Ada, Bo passage: Ada met Bo. Ada left! Bo stayed"

ROWS = {
    "glue/cola": (
        {"publication": "x1", "label": 0, "mark": "*", "sentence": A},
        [Example(f"cola sentence: {A}", "unacceptable")],
    ),
    "glue/sst2": ({"sentence": A, "label": 1}, [Example(f"sst2 sentence: {A}", "positive")]),
    "glue/mrpc": (
        {"Quality": 1, "#1 ID": 1, "#2 ID": 2, "#1 String": A, "#2 String": B},
        [Example(f"mrpc {PAIR_FORM}", "equivalent")],
    ),
    "glue/qqp": (
        {"id": 0, "question1": A, "question2": B, "is_duplicate": 0},
        [Example(f"qqp question1: {A} question2: {B}", "not_duplicate")],
    ),
    "glue/stsb": ({**PAIR, "score": "3.250"}, [Example(f"stsb {PAIR_FORM}", "3.2", 3.25)]),
    "glue/mnli": (MNLI_ROW, [Example(f"mnli {NLI_FORM}", "neutral")]),
    "glue/mnli_mismatched": (MNLI_ROW, [Example(f"mnli {NLI_FORM}", "neutral")]),
    "glue/qnli": (
        {"index": 0, "question": A, "sentence": B, "label": "not_entailment"},
        [Example(f"qnli question: {A} sentence: {B}", "not_entailment")],
    ),
    "glue/rte": ({**PAIR, "label": "entailment"}, [Example(f"rte {PAIR_FORM}", "entailment")]),
    "glue/wnli": ({**PAIR, "label": 1}, [Example(f"wnli {PAIR_FORM}", "entailment")]),
    "super_glue/boolq": (
        {"question": A, "passage": B, "label": False},
        [Example(f"boolq passage: {B} question: {A}", "False")],
    ),
    "super_glue/cb": ({**NLI, "label": "neutral"}, [Example(f"cb {NLI_FORM}", "neutral")]),
    "super_glue/copa": (
        {"premise": "Dusk fell.", "choice1": A, "choice2": B, "question": "effect", "label": 1},
        [
            Example(
                f"copa choice1: {A} choice2: {B} premise: Dusk fell. question: effect", "choice2"
            )
        ],
    ),
    "super_glue/multirc": (
        {
            "passage": {
                "text": "<b>1: </b>Owls hunt.<br>Mice hide.",
                "questions": [
                    {
                        "question": "Who?",
                        "idx": 5,
                        "answers": [
                            {"text": "Mice", "idx": 0, "label": 1},
                            {"text": "", "idx": 1, "label": 0},
                        ],
                    }
                ],
            }
        },
        [
            Example(f"multirc question: Who? answer: {text} paragraph: 1: Owls hunt. {B}", *rest)
            for text, *rest in [("Mice", "True", [3, 5]), ("", "False", [3, 5])]
        ],
    ),
    "super_glue/record": (
        {
            "passage": {
                "text": STORY,
                "entities": [{"start": a, "end": b} for a, b in [(8, 9), (0, 2), (22, 24)]],
            },
            "qas": [
                {
                    "query": "@placeholder waved.",
                    "idx": 0,
                    "answers": [{"text": "Bo"}, {"text": "Ada"}, {"text": "Bo"}],
                }
            ],
        },
        [Example(f"record query: @placeholder waved. {STORY_FORM}", "Ada", ["Ada", "Bo"])],
    ),
    "super_glue/rte": (
        {**NLI, "label": "not_entailment"},
        [Example(f"rte {NLI_FORM}", "not_entailment")],
    ),
    "super_glue/wic": (
        {"word": "hide", **PAIR, "start1": 0, "end1": 1, "start2": 0, "end2": 1, "label": True},
        [Example(f"wic {PAIR_FORM} word: hide", "True")],
    ),
    "super_glue/wsc": (
        {
            "text": "Owls chase the mice when they are hungry.",
            "target": {
                "span1_text": "The mice",
                "span1_index": 2,
                "span2_text": "they",
                "span2_index": 5,
            },
            "label": False,
        },
        [Example("wsc: Owls chase the mice when *they* are hungry.", "the mice", False)],
    ),
}

_LABEL_KEYS = {"label", "Quality", "is_duplicate", "score", "gold_label", "label1", "mark"}


def write_original(name, folder, labelled):
    row = ROWS[name][0] if labelled else _without_labels(ROWS[name][0])
    if name.startswith("super_glue"):
        path, lines = folder / "rows.jsonl", [json.dumps({"idx": 3, **row})]
    else:
        path, lines = folder / "rows.tsv", ["\t".join(row), "\t".join(map(str, row.values()))]
    if labelled and name == "glue/cola":
        del lines[0]
    mark = "\ufeff" if labelled and name == "glue/mrpc" else ""
    path.write_text(mark + "\n".join(lines) + "\n", encoding="utf-8")
    return path


def _without_labels(value):
    if isinstance(value, list):
        return [_without_labels(item) for item in value]
    if not isinstance(value, dict):
        return value
    dropped = _LABEL_KEYS | ({"answers"} if "query" in value else set())
    return {key: _without_labels(item) for key, item in value.items() if key not in dropped}
