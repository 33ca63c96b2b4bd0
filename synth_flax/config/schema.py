"""Builds a config dataclass from nested mappings, reading each value by its field's type."""

import dataclasses
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar

from synth_flax.errors import UserError, require_known

Config = TypeVar("Config")

_BOOLEANS = dict.fromkeys(["true", "yes", "on", "1"], True)
_BOOLEANS |= dict.fromkeys(["false", "no", "off", "0"], False)


def from_mapping(cls: type[Config], values: Mapping[str, Any]) -> Config:
    return _section(cls, values, "", sorted(all_keys(cls)))


def all_keys(cls: Any, prefix: str = "") -> Iterator[str]:
    for name, kind in typing.get_type_hints(cls).items():
        if dataclasses.is_dataclass(kind):
            yield from all_keys(kind, f"{prefix}{name}.")
        else:
            yield prefix + name


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{name}.") if nested else {prefix + name: value}
    return flat


def _section(cls: Any, values: Any, prefix: str, keys: list[str]) -> Any:
    kinds = typing.get_type_hints(cls, include_extras=True)
    arguments = {}
    for name, value in _mapping(values, prefix.rstrip(".")).items():
        if name not in kinds:
            _refuse_key(prefix, name, value, [*keys, *all_keys(cls, prefix)])
        arguments[name] = _read(kinds[name], value, prefix + name, keys)
    return cls(**arguments)


def _refuse_key(prefix: str, name: str, value: Any, keys: list[str]) -> None:
    key = next(iter(flatten({name: value}, prefix)), prefix + name)
    misplaced = [known for known in keys if known.rpartition(".")[2] == name]
    if misplaced:
        raise UserError(f"unknown key '{key}'; did you mean '{misplaced[0]}'?")
    require_known("key", key, keys)


def _mapping(value: Any, key: str) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise UserError(f"{key} is a section of keys, and cannot be {value!r}")
    return value or {}


def _read(kind: Any, value: Any, key: str, keys: list[str]) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        return _section(kind, value, f"{key}.", keys)
    if origin is dict:
        if isinstance(value, str | list):
            raise UserError(f"{key} is a section of keys; set each as {key}.KEY, not as {value!r}")
        items = _mapping(value, key).items()
        return {name: _read(arguments[1], item, f"{key}.{name}", keys) for name, item in items}
    if origin is tuple:
        if isinstance(value, str):
            # Only a pair of brackets: a pattern such as `layers_[01]` keeps its own.
            inner = value[1:-1] if value.startswith("[") and value.endswith("]") else value
            value = [item.strip(" '\"") for item in inner.split(",") if item.strip()]
        if isinstance(value, list | tuple | None):
            return tuple(_read(arguments[0], item, key, keys) for item in value or ())
    if origin in (typing.Union, types.UnionType):
        # Ours are `X | None` and `X | Literal[...]`.
        main, other = arguments
        special = (None,) if other is types.NoneType else typing.get_args(other)
        return value if value in special else _read(main, value, key, keys)
    if value is None:
        raise UserError(f"{key} needs a value")
    if isinstance(value, Mapping | list | tuple):
        raise UserError(f"{key} takes a single value, not {value!r}")
    if origin is Literal:
        require_known(key, str(value), arguments)
        return value
    if origin is Annotated:
        number, allowed = _read(arguments[0], value, key, keys), arguments[1]
        if number not in allowed:
            raise UserError(f"{key} must be {allowed.description}, not {value}")
        return number
    return _scalar(kind, str(value), key)


def _scalar(kind: type, text: str, key: str) -> Any:
    try:
        if kind is bool:
            return _BOOLEANS[text.lower()]
        if kind is int and float(text).is_integer():
            return int(float(text))
        return kind(text)
    except (KeyError, ValueError):
        expected = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise UserError(f"{key} must be {expected}, not {text!r}") from None
