"""SuperGLUE (Wang et al., 2019).

The original files nest what TFDS gives as flat rows, so a task flattens them first.
"""

import collections
import re
from collections.abc import Iterator, Sequence

from synth_flax.data.records import Layout, Record
from synth_flax.errors import UserError
from synth_flax.tasks import scoring, values
from synth_flax.tasks.benchmarks.base import BenchmarkTask, Location
from synth_flax.tasks.task import Example, Metrics, targets_of

_DETERMINERS = frozenset(
    {"a", "an", "the", "this", "that", "these", "those", "which", "whose"}
    | {"my", "your", "his", "her", "our", "their"}
    | {"each", "every", "few", "many", "much", "some"}
)
_BOOLEANS = ("False", "True")


def mark_pronoun(text: str, spans: Record, marks: str = "*{}*") -> str:
    """Puts marks around the pronoun, and sets it apart from any punctuation."""
    pronoun, index = values.text(spans, "span2_text"), values.field(spans, "span2_index", int)
    pattern = re.compile(rf"(\W*)({re.escape(pronoun)})(\W*)", re.IGNORECASE)
    words = text.strip().split(" ")
    # The nearest occurrence, because an index in the validation set is off by one.
    for position in sorted(range(len(words)), key=lambda position: abs(position - index)):
        if match := pattern.fullmatch(words[position]):
            words[position] = f"{match[1]} {marks.format(match[2])} {match[3]}".strip()
            return " ".join(words)
    raise UserError(f"{spans.origin}: the pronoun {pronoun!r} is not in the text")


def candidate(text: str, spans: Record) -> str:
    """The proposed referent, spelt as in the text where it can be, as `wsc.fixed` has it."""
    given, index = values.text(spans, "span1_text"), values.field(spans, "span1_index", int)
    words = text.split()
    if given in text or not 0 <= index < len(words):
        return given
    initial = given[0].lower() if words[index][0].islower() else given[0].upper()
    mended = initial + given[1:].replace("\n", " ").rstrip(".")
    return mended if mended in text else given


def mark_both(text: str, spans: Record) -> str:
    """As `* candidate *` and `# pronoun #`. A candidate that is not in the text goes unmarked."""
    marked, name = mark_pronoun(text, spans, "# {} #"), candidate(text, spans)
    index = values.field(spans, "span1_index", int)
    found = re.finditer(rf"(?<!\w){re.escape(name)}(?!\w)", marked, re.IGNORECASE)
    match = min(found, key=lambda m: abs(marked.count(" ", 0, m.start()) - index), default=None)
    if match is None:
        return marked
    return f"{marked[: match.start()]}* {match[0]} *{marked[match.end() :]}"


def names_candidate(prediction: str, candidate: str) -> bool | None:
    """Whether one's words are all among the other's. None if the prediction names nothing."""
    guess, given = (set(text.lower().split()) - _DETERMINERS for text in (prediction, candidate))
    if not guess:
        return None
    if ("'" in prediction) != ("'" in candidate):  # An owner is not the thing owned.
        return False
    return guess <= given or given <= guess


def _location(dataset: str, folder: str) -> Location:
    return Location(dataset, (f"{folder}/train.jsonl", f"{folder}/val.jsonl"))


class BoolQ(BenchmarkTask):
    name, tag = "super_glue/boolq", "boolq"
    location = _location(name, "BoolQ")
    keys = ("passage", "question")
    label_names = _BOOLEANS


class Cb(BenchmarkTask):
    name, tag = "super_glue/cb", "cb"
    location = _location(name, "CB")
    keys = ("hypothesis", "premise")
    label_names = ("entailment", "contradiction", "neutral")
    headline = ("macro_f1", "accuracy")


class Copa(BenchmarkTask):
    name, tag = "super_glue/copa", "copa"
    location = _location(name, "COPA")
    keys = ("choice1", "choice2", "premise", "question")
    label_names = ("choice1", "choice2")


class MultiRc(BenchmarkTask):
    """An example for each candidate answer; `details` names its question."""

    name, tag = "super_glue/multirc", "multirc"
    location = _location(name, "MultiRC")
    keys = ("question", "answer", "paragraph")
    label_names = _BOOLEANS
    headline = ("f1a", "exact_match")

    @property
    def layout(self) -> Layout:
        return Layout(
            ("paragraph", "idx"),
            ("question", "answer", "label"),
            aliases={"paragraph": ("passage",)},
        )

    def examples(self, record: Record, training: bool) -> Iterator[Example]:
        for row in [record] if "question" in record.fields else self._flatten(record):
            source = re.sub("</?b>", "", self.source(row).replace("<br>", " "))
            index = values.child(row, "idx")
            question = [values.field(index, key, int) for key in ("paragraph", "question")]
            yield Example(source, self.label(row), question)

    def metrics(self, predictions: Sequence[str], examples: Sequence[Example]) -> Metrics:
        guesses = [text.strip() for text in predictions]
        marks = collections.defaultdict(list)
        for guess, example in zip(guesses, examples, strict=True):
            marks[tuple(example.details)].append(guess == example.target)
        return {
            "f1a": scoring.binary_f1(guesses, targets_of(examples), positive="True"),
            "exact_match": scoring.percent(map(all, marks.values())),
        }

    def _flatten(self, record: Record) -> Iterator[Record]:
        passage = values.child(record, "paragraph")
        for question in values.children(passage, "questions"):
            index = {
                "paragraph": values.field(record, "idx", int),
                "question": values.field(question, "idx", int),
            }
            for answer in values.children(question, "answers"):
                fields = {
                    "paragraph": values.text(passage, "text"),
                    "question": values.field(question, "question", str),
                    "answer": values.field(answer, "text", str),
                    "label": answer.fields.get("label"),
                    "idx": index,
                }
                yield Record(fields, record.origin)


class ReCoRD(BenchmarkTask):
    """Trains on every right answer, but scores a query once; `details` lists those answers."""

    name = "super_glue/record"
    location = _location(name, "ReCoRD")
    headline = ("f1", "exact_match")

    @property
    def layout(self) -> Layout:
        return Layout(("passage",), ("query", "entities", "answers", "qas"))

    def examples(self, record: Record, training: bool) -> Iterator[Example]:
        for row in [record] if "query" in record.fields else self._flatten(record):
            source = self.source(row)
            right = values.texts(row, "answers") if row.fields.get("answers") else []
            if not right:
                yield Example(source)
            for answer in right if training else right[:1]:
                yield Example(source, answer, right)

    def metrics(self, predictions: Sequence[str], examples: Sequence[Example]) -> Metrics:
        pairs = list(zip(predictions, (example.details for example in examples), strict=True))
        return {
            "f1": scoring.percent(scoring.token_f1(*pair) for pair in pairs),
            "exact_match": scoring.percent(scoring.exact_match(*pair) for pair in pairs),
        }

    def source(self, record: Record) -> str:
        # Each highlight becomes a sentence, with a full stop before it unless one has just ended.
        passage = re.sub("(?<=[.?!\"'])\n@highlight\n", " ", values.text(record, "passage"))
        passage = passage.replace("\n@highlight\n", ". ")
        query, entities = values.text(record, "query"), ", ".join(values.texts(record, "entities"))
        return f"record query: {query} entities: {entities} passage: {passage}"

    def _flatten(self, record: Record) -> Iterator[Record]:
        passage = values.child(record, "passage")
        text = values.text(passage, "text")
        entities = {
            text[values.field(span, "start", int) : values.field(span, "end", int) + 1]
            for span in values.children(passage, "entities")
        }
        for question in values.children(record, "qas"):
            right = values.children(question, "answers") if "answers" in question.fields else []
            fields = {
                "passage": text,
                "query": values.text(question, "query"),
                "entities": sorted(entities),
                "answers": sorted({values.text(answer, "text") for answer in right}),
            }
            yield Record(fields, record.origin)


class Rte(BenchmarkTask):
    name, tag = "super_glue/rte", "rte"
    location = _location(name, "RTE")
    keys = ("hypothesis", "premise")
    label_names = ("entailment", "not_entailment")


class Wic(BenchmarkTask):
    name, tag = "super_glue/wic", "wic"
    location = _location(name, "WiC")
    keys = ("sentence1", "sentence2", "word")
    label_names = _BOOLEANS


class Wsc(BenchmarkTask):
    """The model writes what a marked pronoun refers to.

    The target is the row's candidate, and `details` says whether that is the true referent. Only
    true rows can be trained on; a false row is answered rightly by naming something else.
    """

    name = "super_glue/wsc"
    location = _location("super_glue/wsc.fixed", "WSC")
    label_names = _BOOLEANS

    @property
    def layout(self) -> Layout:
        spans = ("span1_text", "span1_index", "span2_text", "span2_index")
        return Layout(("text",), ("label", "target", *spans))

    def examples(self, record: Record, training: bool) -> Iterator[Example]:
        text, label = values.text(record, "text"), self.label(record)
        spans = self._spans(record)
        source = f"wsc: {mark_pronoun(text, spans)}"
        if label is None:
            yield Example(source)
        elif label == "True" or not training:
            yield Example(source, candidate(text, spans), label == "True")

    def metrics(self, predictions: Sequence[str], examples: Sequence[Example]) -> Metrics:
        verdicts = map(names_candidate, predictions, targets_of(examples))
        marks = (said == example.details for said, example in zip(verdicts, examples, strict=True))
        return {"accuracy": scoring.percent(marks)}

    @staticmethod
    def _spans(record: Record) -> Record:
        return record if "span1_text" in record.fields else values.child(record, "target")


class WscTrueOrFalse(Wsc):
    """T5's other form, which the released t5-small answers: is the marked candidate right?"""

    name = "super_glue/wsc_true_or_false"

    def examples(self, record: Record, training: bool) -> Iterator[Example]:
        text = mark_both(values.text(record, "text"), self._spans(record))
        yield Example(f"wsc text: {text}", self.label(record))

    metrics = BenchmarkTask.metrics


SUPER_GLUE = (BoolQ, Cb, Copa, MultiRc, ReCoRD, Rte, Wic, Wsc)
