"""A task's examples in a source: checked, with bad rows refused or counted, and tokenised."""

import collections
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from etils import epath

from synth_flax import files
from synth_flax.data.corpus import Corpus
from synth_flax.data.encoding import Encoder, Text
from synth_flax.data.records import Part, Record, Skipped, fold, listed
from synth_flax.data.token_cache import distinct_targets, prepare_corpus
from synth_flax.errors import UserError
from synth_flax.tasks.task import Example, Task
from synth_flax.tasks.values import Blank

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Reading:
    """One task's pass over some parts.

    Attributes:
      name: what messages call these parts.
      needs_targets: whether an unlabelled row is a bad one.
      labels: a classifier's labels, if they are known yet.
    """

    task: Task
    name: str
    parts: Sequence[Part]
    training: bool
    needs_targets: bool
    labels: tuple[str, ...] = ()

    def examples(self, skipped: Skipped) -> Iterator[Example]:
        return skipped.good(itertools.chain.from_iterable(map(self.rows, self.parts)))

    def other_columns(self) -> Iterator[dict[str, Any]]:
        """For each of `examples`, the columns of its row that the task does not read."""
        for part in self.parts:
            for record, examples in Skipped().good(self._records(part)):
                yield from (record.others() for _ in examples)

    def rows(self, part: Part) -> Iterator[Example | UserError]:
        """The examples and, where they are skipped, an error in place of each bad row's."""
        for row in self._records(part):
            yield from [row] if isinstance(row, UserError) else row[1]

    def corpus(self, encoder: Encoder) -> Corpus:
        return prepare_corpus(self.parts, self._texts, encoder, self._recipe, self._cache)

    def distinct_labels(self) -> tuple[str, ...]:
        labels, skipped = distinct_targets(self.parts, self._texts, self._recipe, self._cache)
        if not labels:
            self.require_examples(0, skipped)
        spellings = collections.defaultdict(list)
        for label in sorted(labels):
            spellings[fold(label)].append(label)
        if alike := next((group for group in spellings.values() if len(group) > 1), None):
            log.warning(
                f"{self.name}: {' and '.join(map(repr, alike))} are separate labels; "
                "data.label_names can join them"
            )
        return tuple(sorted(labels))

    def require_examples(self, count: int, skipped: Skipped) -> None:
        """Refuses to go on with no examples, and says what was skipped."""
        if not count:
            cause = f": {skipped}" if skipped.count else ""
            raise UserError(f"{self.name} has no examples{cause}")
        if skipped.count:
            log.warning(f"{self.name}: {skipped}")

    def _records(self, part: Part) -> Iterator[tuple[Record, list[Example]] | UserError]:
        for row in part.read():
            try:  # A row gives all of its examples, or none.
                yield row if isinstance(row, UserError) else (row, list(self._checked(row)))
            except UserError as fault:
                is_blank = isinstance(fault, Blank)
                if not (self.task.data.skip_bad_rows or (part.skips_blanks and is_blank)):
                    raise
                yield fault

    def _checked(self, record: Record) -> Iterable[Example]:
        for example in self.task.examples(record, self.training):
            if example.target is None:
                if self.needs_targets:
                    raise self._unlabelled(record)
            elif self.labels and example.target not in self._known_labels:
                raise UserError(
                    f"{record.origin}: the label {example.target!r} was not seen in training, "
                    f"which had {listed(self.labels)}"
                )
            yield example

    def _unlabelled(self, record: Record) -> UserError:
        found = (
            f"the columns are {listed(map(repr, record.columns))}"
            if record.columns
            else "plain text has one column, so use A,B for two files, or .csv, .tsv or .jsonl"
        )
        return UserError(f"{record.origin}: no {self.task.target_field} to train on; {found}")

    def _texts(self, part: Part) -> Iterator[Text | UserError]:
        for row in self.rows(part):
            yield row if isinstance(row, UserError) else (row.source, row.target)

    @functools.cached_property
    def _known_labels(self) -> frozenset[str]:
        return frozenset(self.labels)

    @property
    def _recipe(self) -> str:
        """Lists a setting only where it is in use, so that a new one leaves old caches valid."""
        data = self.task.data
        settings = {
            "skip_bad_rows": data.skip_bad_rows,
            "label_names": data.label_names,
            "evaluation": self.task.is_supervised and not self.training,
        }
        in_use = [item for item in settings.items() if item[1]]
        return repr((self.task.name, self.task.layout, *in_use))

    @property
    def _cache(self) -> epath.Path:
        return files.absolute(self.task.data.cache_dir or files.cache_root())


def read_prompts(file: str, task: Task) -> list[str]:
    from synth_flax.tasks import prompts

    return [prompt.text for prompt in prompts.read_prompts(file, task)]
