"""A task's examples in a source: checked, with bad rows refused or counted, and tokenised."""

import collections
import dataclasses
import functools
import itertools
import json
import logging
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from etils import epath

from synth_flax import files
from synth_flax.data.corpus import Corpus
from synth_flax.data.encoding import Encoder, Text, Tokenised
from synth_flax.data.records import Part, Record, Skipped, fold, listed
from synth_flax.data.token_cache import distinct_targets, prepare_corpus
from synth_flax.data.tokenizers.base import Tokenizer
from synth_flax.errors import UserError
from synth_flax.tasks.general import PlainText
from synth_flax.tasks.task import Example, Task
from synth_flax.tasks.values import Blank, without_point

# How pandas, R, spreadsheets and databases write a value that is missing.
_MISSING = {"nan", "na", "n/a", "#n/a", "<na>", "null", "none", "\\n", "-", "?"}

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Reading:
    """One task's pass over some parts.

    Attributes:
      name: what messages call these parts.
      needs_targets: whether an unlabelled row is a bad one.
      labels: a classifier's labels, if they are known yet.
      tokenizer: the model's, if it is known yet.
    """

    task: Task
    name: str
    parts: Sequence[Part]
    training: bool
    needs_targets: bool
    labels: tuple[str, ...] = ()
    tokenizer: Tokenizer | None = None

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
        if not self.task.data.label_names:  # Names that the user has given are meant.
            _check_labels(self.name, sorted(labels))
        return tuple(sorted(labels))

    def require_examples(self, count: int, skipped: Skipped, truncated: int = 0) -> None:
        """Refuses to go on with no examples, and says what was skipped."""
        if not count and truncated:
            raise UserError(f"{self.name}: no reply begins within model.max_length; raise it")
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
                raise self._unseen(record, example.target)
            yield self._for_model(record, example, self.tokenizer) if self.tokenizer else example

    def _for_model(self, record: Record, example: Example, tokenizer: Tokenizer) -> Example:
        """Finds the faults that only a tokenizer can, while the row's place is still known."""
        source = example.source
        if isinstance(source, Tokenised) and source.ids.max() >= tokenizer.size:
            raise UserError(
                f"{record.origin}: the token id {source.ids.max()} is past the model's last, "
                f"{tokenizer.size - 1}; name the ids' tokenizer with tokenizer.path or init_from"
            )
        if self.task.objective != "chat":
            return example
        try:
            ids, is_reply = tokenizer.encode_chat(json.loads(source))
        except UserError as error:
            raise UserError(f"{record.origin}: {error}") from None
        if not is_reply[1:].any():
            raise UserError(f"{record.origin}: no message has the role 'assistant' to learn from")
        return Example(Tokenised.of(source, ids, is_reply))

    def _unseen(self, record: Record, label: str) -> UserError:
        advice = ""
        if without_point(label) in map(without_point, self.labels):
            advice = f"; to read it as one of those, set {_mapping(self.labels)}"
        return UserError(
            f"{record.origin}: the label {label!r} was not seen in training, "
            f"which had {listed(self.labels)}{advice}"
        )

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
        layout = self.task.layout
        if isinstance(self.task, PlainText):  # Its aliases change no text that had a cache.
            layout = dataclasses.replace(layout, aliases={})
        return repr((self.task.name, layout, *in_use))

    @property
    def _cache(self) -> epath.Path:
        return files.absolute(self.task.data.cache_dir or files.cache_root())


def _check_labels(source: str, labels: Sequence[str]) -> None:
    """Points out labels that were hardly meant as classes of their own."""
    missing = [label for label in labels if fold(label) in _MISSING]
    meant = [label for label in labels if label not in missing]
    left_out = f"data.skip_bad_rows=true to leave out the rows with {_joined(missing)}"
    if numbers := _spelled_alike(labels, without_point):
        raise UserError(
            f"{source} has the labels {listed(map(repr, labels))}, of which {_joined(numbers[0])} "
            f"are one number; to join them, set {_mapping(sorted(set(map(without_point, meant))))}"
            + (f", and {left_out}" if missing else "")
        )
    if missing:
        log.warning(
            f"{source}: {_joined(missing)} may stand for a missing label, but each becomes a "
            f"class; set {_mapping(meant)} {left_out}"
        )
    if alike := _spelled_alike(labels, fold):
        log.warning(
            f"{source}: {_joined(alike[0])} are separate labels; data.label_names can join them"
        )


def _spelled_alike(labels: Iterable[str], plain: Callable[[str], str]) -> list[list[str]]:
    spellings = collections.defaultdict(list)
    for label in labels:
        spellings[plain(label)].append(label)
    return [group for group in spellings.values() if len(group) > 1]


def _joined(labels: Iterable[str]) -> str:
    return " and ".join(map(repr, labels))


def _mapping(labels: Sequence[str], most: int = 10) -> str:
    """The overrides that accept just these labels, whether a number has a point or not."""
    # A key cannot hold a point, but a label that is one of the names passes under any key.
    pairs = ((without_point(name).replace(".", "_"), name) for name in labels)
    keys = [shlex.quote(f"data.label_names.{key}={name}") for key, name in pairs]
    return " ".join(keys[:most]) + (" and so on" if len(keys) > most else "")
