"""Tasks that write one text from another."""

from collections.abc import Iterator, Sequence

from synth_flax.data.records import Record
from synth_flax.tasks import values
from synth_flax.tasks.metrics import overlap
from synth_flax.tasks.task import Example, Metrics, Task, targets_of


class TextPairs(Task):
    def examples(self, record: Record, training: bool) -> Iterator[Example]:
        yield Example(
            values.text(record, self.data.source_column),
            values.optional_text(record, self.data.target_column),
        )


class Translation(TextPairs):
    name = "translation"

    def metrics(self, predictions: Sequence[str], examples: Sequence[Example]) -> Metrics:
        score, signature = overlap.sacre_bleu(predictions, targets_of(examples))
        return {"bleu": score, "bleu_signature": signature}


class Summarization(TextPairs):
    name = "summarization"

    def metrics(self, predictions: Sequence[str], examples: Sequence[Example]) -> Metrics:
        return {**overlap.rouge(predictions, targets_of(examples))}
