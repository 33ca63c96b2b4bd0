"""Builds a config dataclass from nested mappings, with pydantic, and words its complaints."""

import contextlib
import dataclasses
import functools
import math
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar

import pydantic

from synth_flax.errors import UserError, require_known
from synth_flax.ranges import LIMITS
from synth_flax.roles import Role

Section = TypeVar("Section")

_EXPECTED = {"bool": "true or false", "int": "a whole number", "float": "a number"}
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
_adapter: Callable[[Any], pydantic.TypeAdapter[Any]] = functools.cache(pydantic.TypeAdapter)


def from_mapping(
    cls: type[Section], values: Mapping[str, Any], limits: Mapping[str, int] = LIMITS
) -> Section:
    """`limits` has the greatest value of some keys. Any fault is a `UserError` of one line."""
    try:
        return _adapter(cls).validate_python(_respelled(cls, values, "", limits), extra="forbid")
    except pydantic.ValidationError as error:
        # Where a key takes one value or a list, the deeper fault is that of the list's item.
        faults = error.errors()
        alike = [each for each in faults if each["loc"][:2] == faults[0]["loc"][:2]]
        raise _complaint(cls, max(alike, key=lambda each: len(each["loc"]))) from None


def all_keys(cls: Any, prefix: str = "") -> Iterator[str]:
    for name in _hints(cls):
        if dataclasses.is_dataclass(kind := _field(cls, name)):
            yield from all_keys(kind, f"{prefix}{name}.")
        else:
            yield prefix + name


def role_of(cls: Any, key: str) -> Role:
    """The role of the key's own field, or else of the nearest section above it that has one."""
    role, kind = Role(0), cls
    for name in key.split("."):
        if _is_section(kind):
            role, kind = _split_role(_hint(kind, name))[1] or role, _field(kind, name)
    return role


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{name}.") if nested else {f"{prefix}{name}": value}
    return flat


def _respelled(kind: Any, value: Any, key: str, limits: Mapping[str, int]) -> Any:
    """Turns the spellings that pydantic lacks into its own: `a,b`, `1e3`, and an empty section.

    Other single values become text, so a value reads the same from Python as from a file.
    """
    if _is_section(kind) and isinstance(value, Mapping | None):
        return {
            name: _respelled(_field(kind, name), item, f"{key}.{name}" if key else name, limits)
            for name, item in (value or {}).items()
        }
    if isinstance(value, list | tuple) or (isinstance(value, str) and {",", "["} & set(value)):
        kind = _list_in(kind)
    if typing.get_origin(kind) is tuple and not isinstance(value, Mapping):
        items = value if isinstance(value, list | tuple) else _split(value)
        return [_respelled(typing.get_args(kind)[0], item, key, limits) for item in items]
    if isinstance(value, Mapping | list | tuple | None):
        return value
    if _main_type(kind)[0] is int and (number := _whole_number(str(value))) is not None:
        if number > limits.get(key, number):
            raise UserError(f"{key} must be at most {limits[key]:,}, not {number:,}")
        return number
    return str(value)


def _list_in(kind: Any) -> Any:
    """The list in a type such as `X | tuple[X, ...]`, or else the type itself."""
    return next((each for each in typing.get_args(kind) if typing.get_origin(each) is tuple), kind)


def _split(value: object) -> list[str]:
    text = "" if value is None else str(value)
    # Only a pair of brackets is removed, so a pattern such as `layers_[01]` keeps its own.
    inner = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    return [item.strip(" '\"") for item in inner.split(",") if item.strip()]


def _whole_number(text: str) -> int | None:
    with contextlib.suppress(ValueError):
        if float(text).is_integer():
            return int(float(text))
    return None


def _complaint(cls: Any, error: Mapping[str, Any]) -> UserError:
    """Pydantic's account of a fault, in terms of the dotted key that the user wrote."""
    if isinstance(cause := error.get("ctx", {}).get("error"), UserError):
        return cause  # A section's own `__post_init__` raised it.
    section, kind, value = cls, cls, error["input"]
    names: list[str] = []
    for name in error["loc"]:
        if _is_section(kind):  # The rest of the location names a list's item or a union's member.
            section, kind, names = kind, _field(kind, name), [*names, str(name)]
    key, (main, bounds) = ".".join(names), _main_type(kind)
    if kind is None:
        return _unknown_key(key, value, [*sorted(all_keys(cls)), *_siblings(key, section)])
    if dataclasses.is_dataclass(kind):
        return UserError(f"{key} is a section of keys, and cannot be {value!r}")
    if _is_section(kind):
        return UserError(f"{key} is a section of keys; set each as {key}.KEY, not as {value!r}")
    if value is None:
        return UserError(f"{key} needs a value")
    if isinstance(value, Mapping | list | tuple):
        return UserError(f"{key} takes a single value, not {value!r}")
    if typing.get_origin(main) is Literal:
        require_known(key, value, typing.get_args(main))
    if error["type"].startswith(("greater_than", "less_than")):
        return UserError(f"{key} must be {_in_words(bounds)}, not {value}")
    expected = _EXPECTED.get(error["type"].partition("_")[0])
    return UserError(f"{key} must be {expected}, not {value!r}" if expected else error["msg"])


def _unknown_key(key: str, value: Any, known: list[str]) -> UserError:
    name, written = key.rpartition(".")[2], next(iter(flatten({key: value})), key)
    misplaced = [each for each in known if each.rpartition(".")[2] == name]
    if not misplaced:
        require_known("key", written, known)
    return UserError(f"unknown key '{written}'; did you mean '{misplaced[0]}'?")


def _siblings(key: str, section: Any) -> Iterator[str]:
    """The keys beside this one. `all_keys` lacks those under a name such as `data.tasks.NAME`."""
    return all_keys(section, "".join(key.rpartition(".")[:2]))


def _in_words(bounds: Any) -> str:
    limits = ((words, getattr(bounds, name)) for name, words in _BOUNDS.items())
    return " and ".join(f"{words} {at}" for words, at in limits if at not in (None, math.inf))


@functools.cache
def _hints(cls: Any) -> dict[str, Any]:
    return typing.get_type_hints(cls, include_extras=True)


def _split_role(hint: Any) -> tuple[Any, Role | None]:
    """The type without its role, which comes after any bounds, and the role if it has one."""
    *kind, role = typing.get_args(hint) or [None]
    if not isinstance(role, Role):
        return hint, None
    return Annotated[*kind] if len(kind) > 1 else kind[0], role


def _is_section(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) or typing.get_origin(kind) in (dict, Mapping)


def _hint(section: Any, name: str) -> Any:
    arguments = typing.get_args(section)  # A dict takes any name, and has one type of value.
    return arguments[1] if arguments else _hints(section).get(name)


def _field(section: Any, name: str) -> Any:
    """The type of a section's key, or None if it has no such key."""
    return _split_role(_hint(section, name))[0]


def _main_type(kind: Any) -> tuple[Any, Any]:
    """The type and the bounds, if any, of `X` in `X | None`, `tuple[X, ...]` or `X` itself."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType, tuple):
        return _main_type(arguments[0])
    return (arguments[0], arguments[1]) if origin is Annotated else (kind, None)
