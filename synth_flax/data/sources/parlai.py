"""Dialogues in ParlAI's numbered text format, as PersonaChat comes."""

import re
from collections.abc import Iterator

from etils import epath

from synth_flax.data.config import DataConfig
from synth_flax.data.records import Layout, Record
from synth_flax.data.sources.decoding import numbered_lines, origin
from synth_flax.errors import UserError

_NUMBERED = re.compile(r"\s*([0-9]{1,9}) (.*)")
_OWN_PERSONA = "your persona:"
_PARTNERS_PERSONA = "partner's persona:"


def read_parlai(path: epath.Path, layout: Layout, data: DataConfig) -> Iterator[Record]:
    """A dialogue starts where the numbering does. Its persona is that of the side that replies."""
    dialogue = None
    for number, line in numbered_lines(path, data.encoding):
        if not line.strip():
            continue
        where = origin(path, number)
        numbered = _NUMBERED.match(line)
        if not numbered:
            raise UserError(f"{where}: a line of ParlAI text must start with a number and a space")
        if dialogue is None or int(numbered[1]) == 1:
            if dialogue:
                yield _finished(dialogue)
            dialogue = Record({"persona": [], "turns": []}, where)
        text, *columns = numbered[2].split("\t")
        if text.startswith(_OWN_PERSONA):
            dialogue.fields["persona"].append(text.removeprefix(_OWN_PERSONA).strip())
        elif not text.startswith(_PARTNERS_PERSONA):
            if not columns:
                raise UserError(f"{where}: no tab between the utterance and its reply")
            dialogue.fields["turns"].append((text.strip(), columns[0].strip()))
    if dialogue:
        yield _finished(dialogue)


def _finished(dialogue: Record) -> Record:
    if not dialogue.fields["turns"]:
        raise UserError(f"{dialogue.origin}: the dialogue has no turns")
    return dialogue
