"""A program written against a release keeps working: its flags, keys and arguments are all there.

Each release adds its fixture with `python tests/test_released_interface.py NAME.json`.
"""

import dataclasses
import inspect
import json
import sys
from pathlib import Path

import click
import pytest

import synth_flax
from synth_flax.cli.main import main

RELEASES = sorted((Path(__file__).parent / "fixtures" / "interface").glob("*.json"))
EXPORT = Path(__file__).parent / "fixtures" / "format_1" / "export"


def plain(value):
    """A default as JSON holds it. One that JSON can't hold is not compared."""
    return json.loads(json.dumps(value, default=lambda _: None))


def commands(command=main, name="synth-flax"):
    options = [each for each in command.params if isinstance(each, click.Option)]
    yield (
        name,
        {
            "arguments": [
                [each.nargs, each.required] for each in command.params if each not in options
            ],
            "flags": {
                flag: [each.is_flag, each.multiple, each.required, plain(each.default)]
                for each in options
                for flag in each.opts + each.secondary_opts
            },
        },
    )
    for word, below in getattr(command, "commands", {}).items():
        yield from commands(below, f"{name} {word}")


def keys(section, prefix=""):
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            yield from keys(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, plain(value)


def parameters(function):
    """Flax adds `parent` and `name` after a module's own fields, and they are given by keyword."""
    return {
        each.name: {"kind": each.kind.name}
        | ({} if each.default is each.empty else {"default": plain(each.default)})
        for each in inspect.signature(function).parameters.values()
        if each.name not in ("self", "parent", "name")
    }


def functions(model):
    owners = {name: getattr(synth_flax, name) for name in synth_flax.__all__}
    yield from ((name, parameters(owner)) for name, owner in owners.items() if callable(owner))
    methods = {
        "SynthesizerAttention": ["__call__", "prefill", "decode"],
        "Task": ["examples", "metrics", "default_source"],
        "model": [name for name in vars(type(model)) if not name.startswith("_")],
        "model.tokenizer": ["encode", "decode"],
    }
    owners |= {"model": model, "model.tokenizer": model.tokenizer}
    for owner, names in methods.items():
        for name in names:
            if callable(method := getattr(owners[owner], name)):
                yield f"{owner}.{name}", parameters(method)


def interface():
    from synth_flax.conversion.request import ConvertKeys

    model = synth_flax.load(EXPORT)
    return {
        "commands": dict(commands()),
        "keys": dict(keys(type(model.config)())) | dict(keys(ConvertKeys())),
        "functions": dict(functions(model)),
        "attributes": [name for name in dir(model) if not name.startswith("_")],
    }


@pytest.fixture(scope="module")
def today():
    return interface()


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text("utf-8"))


def test_every_command_takes_its_released_flags_and_arguments(released, today):
    assert "--task-file" in released["commands"]["synth-flax train"]["flags"]
    for name, before in released["commands"].items():
        now = today["commands"][name]
        assert now["arguments"] == before["arguments"], name
        assert {flag: now["flags"].get(flag) for flag in before["flags"]} == before["flags"], name
        new = now["flags"].keys() - before["flags"].keys()
        assert not [flag for flag in new if now["flags"][flag][2]], "a new flag is required"


def test_every_released_key_has_its_released_default(released, today):
    assert {key: today["keys"].get(key, "gone") for key in released["keys"]} == released["keys"]


def test_every_released_call_still_binds_alike(released, today):
    def positional(found):
        return [name for name, each in found.items() if each["kind"] == "POSITIONAL_OR_KEYWORD"]

    assert set(released["attributes"]) <= set(today["attributes"])
    for function, before in released["functions"].items():
        now = today["functions"][function]
        assert positional(now)[: len(positional(before))] == positional(before), function
        for name, each in before.items():
            assert each.items() <= now[name].items(), (function, name)
        for name in now.keys() - before.keys():
            assert "default" in now[name] or now[name]["kind"].startswith("VAR"), (function, name)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(interface()) + "\n")
