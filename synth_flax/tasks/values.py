"""Reads a record's fields, and refuses a bad one by saying where it is."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any, TypeVar

from synth_flax.data.records import Record
from synth_flax.errors import UserError

Value = TypeVar("Value")

_KIND_NAMES = {str: "text", int: "a whole number", list: "a list", dict: "an object"}


class Blank(UserError):
    """A text that is empty, or only white space."""


def bad_value(record: Record, name: str, expected: str, value: Any) -> UserError:
    return UserError(f"{record.origin}: {name!r} must be {expected}, not {reprlib.repr(value)}")


def field(record: Record, name: str, kind: type[Value]) -> Value:
    if name not in record.fields:
        raise UserError(f"{record.origin}: {name!r} is missing")
    value = record.fields[name]
    if not isinstance(value, kind) or isinstance(value, bool):
        raise bad_value(record, name, _KIND_NAMES[kind], value)
    return value


def text(record: Record, name: str) -> str:
    value = field(record, name, str)
    if not value or value.isspace():
        raise Blank(f"{record.origin}: {name!r} is empty")
    return value


def optional_text(record: Record, name: str) -> str | None:
    return None if record.fields.get(name) is None else text(record, name)


def texts(record: Record, name: str) -> list[str]:
    values = field(record, name, list)
    if not all(isinstance(value, str) for value in values):
        raise bad_value(record, name, "a list of texts", values)
    return values


def without_point(label: str) -> str:
    """pandas and spreadsheets write class 1 as 1.0 once its column has had a gap."""
    return re.sub(r"^(-?[0-9]+)\.0+$", r"\1", label)


def child(record: Record, name: str) -> Record:
    """A nested JSON object, as a record of its own."""
    return Record(field(record, name, dict), record.origin)


def children(record: Record, name: str) -> list[Record]:
    values = field(record, name, list)
    if not all(isinstance(value, Mapping) for value in values):
        raise bad_value(record, name, "a list of objects", values)
    return [Record(value, record.origin) for value in values]
