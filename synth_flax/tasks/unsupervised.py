"""Tasks that learn from plain text."""

from collections.abc import Iterator

from synth_flax.data.records import Layout, Record
from synth_flax.tasks import values
from synth_flax.tasks.task import Example, Task


class PlainText(Task):
    @property
    def layout(self) -> Layout:
        return Layout((self.data.text_column,), text_files="running_text")

    def examples(self, record: Record, training: bool) -> Iterator[Example]:
        # White space is kept: a record may be a stretch of a longer text.
        if text := values.field(record, self.data.text_column, str):
            yield Example(text)


class LanguageModeling(PlainText):
    name = "language_modeling"
    objective = "language_modeling"


class SpanCorruption(PlainText):
    name = "span_corruption"
    objective = "span_corruption"
