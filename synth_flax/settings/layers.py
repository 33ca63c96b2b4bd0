"""Configs as layers of flat `section.key` values: YAML files that extend others, then overrides.

Values stay text here, so that YAML's guesses (`no`, `1e-3`, `007`) never apply, and no tag runs.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from synth_flax.errors import UserError, require_known

Layer = dict[str, Any]

MAX_DEPTH = 8
_PACKAGE = Path(__file__).parent.parent
# Inside the package once installed, and beside it in a clone.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def named_configs() -> dict[str, Path]:
    paths = sorted(CONFIGS.rglob("*.yaml"), key=lambda path: (len(path.parts), path))
    return {path.relative_to(CONFIGS).with_suffix("").as_posix(): path for path in paths}


def find_config(name: str, extended_by: Path | None = None) -> Path:
    """A file, or else a named config, which is how `demo.yaml` of one's own extends `demo`."""
    beside = Path() if extended_by is None else extended_by.parent
    for path in (beside / name, beside / f"{name}.yaml"):
        if path.is_file() and not (path.resolve() == extended_by and name in named_configs()):
            return path.resolve()
    named, short = named_configs(), name.removeprefix("configs/").removesuffix(".yaml")
    require_known("config", short, named)
    return named[short].resolve()


def file_layers(path: Path, extended_by: tuple[Path, ...] = ()) -> list[Layer]:
    """The layers of a file and of those that it extends, the base first."""
    if path in extended_by:
        circle = " → ".join(file.name for file in (*extended_by, path))
        raise UserError(f"configs extend each other in a circle: {circle}")
    try:
        root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} must hold `key: value` lines")
    layer: Layer = {}
    _collect(root, (), layer, path)
    base = layer.pop("extends", None)
    if base is None:
        return [layer]
    return [*file_layers(find_config(str(base), path), (*extended_by, path)), layer]


def override_layer(overrides: Iterable[str]) -> Layer:
    layer = {}
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise UserError(f"expected key=value, not {override!r}")
        layer[key] = None if value in ("", "null") else value
    return layer


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        place = nested
        for section in sections:
            if place.get(section) is None:
                place[section] = {}
            place = place[section]
            if not isinstance(place, dict):
                raise UserError(f"'{section}' is set both as a value and as a section, in '{key}'")
        if isinstance(place.get(name), dict):
            if value is None:
                continue
            raise UserError(f"{key} is a section of keys, and cannot be {value!r}")
        place[name] = value
    return nested


def _collect(node: yaml.Node, key: tuple[str, ...], layer: Layer, path: Path) -> None:
    name, where = ".".join(key), f"{path}, line {node.start_mark.line + 1}"
    if len(key) > MAX_DEPTH:
        raise UserError(f"{where}: keys are nested more than {MAX_DEPTH} deep")
    if isinstance(node, yaml.MappingNode):
        for child_key, child in node.value:
            _collect(child, (*key, str(_text(child_key, where))), layer, path)
    elif name in layer:
        raise UserError(f"{where}: '{name}' is set twice")
    elif isinstance(node, yaml.SequenceNode):
        layer[name] = [_text(item, where) for item in node.value]
    else:
        layer[name] = _text(node, where)


def _text(node: yaml.Node, where: str) -> str | None:
    if not isinstance(node, yaml.ScalarNode):
        raise UserError(f"{where}: expected a single value")
    return None if node.tag.endswith(":null") else node.value
