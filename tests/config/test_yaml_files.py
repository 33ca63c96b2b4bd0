"""Config files and overrides, read without building a model's config."""

import dataclasses
import random
from typing import Literal

import pytest
import yaml

from synth_flax.config.schema import from_mapping
from synth_flax.config.yaml_files import file_layers, find_config, nest, override_layer
from synth_flax.errors import UserError
from synth_flax.ranges import Count, Positive


@dataclasses.dataclass(frozen=True)
class Section:
    count: Count = 1
    rate: Positive = 1.0
    flag: bool = False
    text: str | None = None
    names: tuple[str, ...] = ()
    mode: Literal["no", "yes"] = "yes"
    table: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Settings:
    a: Section = dataclasses.field(default_factory=Section)


def settings(layer):
    return from_mapping(Settings, nest(layer)).a


def aliases(first, form):
    """Six lines, which stand for 30 ** 5 values."""
    lines = [f"l0: &l0 {first}"]
    for n in range(1, 6):
        lines.append(f"l{n}: &l{n} " + form % ", ".join(f"k{i}: *l{n - 1}" for i in range(30)))
    return "\n".join(lines)


@pytest.fixture
def layer_of(tmp_path):
    def layer_of(content):
        path = tmp_path / "a.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return file_layers(path)[-1]

    return layer_of


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a: {b: 1}\nc: 2\na: {b: 3}", "line 3: 'a.b' is set twice"),
        ("a: {b: 1}\na: 3", "line 2: 'a' is set twice"),
        ("a: {b: 1}\na.b: 2", "line 2: 'a.b' is set twice"),
        ("a:\n  prefix: translate: \n", "line 2: .* quote a value that has a colon"),
        ("a:\n\tb: 1", "line 2: .* indent with spaces"),
        ('a: "C:\\data"', "Windows path"),
        ("a:\n  b: 1\n c: 2", "line 3: not valid YAML"),
        ("a: 'open\nb: 1\n", "line 1: not valid YAML"),
        ('a: "\\U99999999"', "not valid YAML"),
        (b"a: 1\nb: caf\xe9\n", "line 2: not valid UTF-8"),
        ("a: !include b.yaml", "tags such as !include"),
        ("extends: [demo, translation]", "one config"),
        ("extends: base.yaml", "extends 'base.yaml': .*base.yaml: no such file"),
        ("#" * 65_537, "larger than a config may be, 65,536 bytes"),
        ("a: " + "[" * 60_000, "nested more than 8 deep"),
        ("".join(" " * n + "a:\n" for n in range(300)), "line 9: keys are nested"),
        (aliases("{x: 1}", "{%s}"), "aliases expand"),
        (aliases("{}", "{%s}"), "aliases expand"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_broken_file_gets_one_line(content, message, layer_of):
    with pytest.raises(UserError, match=rf"^\S*a\.yaml.*{message}.*\Z"):
        layer_of(content)


def test_an_alias_and_a_section_that_is_also_dotted_are_read(layer_of):
    layer = layer_of("a: {b: &same [x, y]}\na.c: *same")
    assert layer == {"a.b": ["x", "y"], "a.c": ["x", "y"]}


def test_no_tag_runs(layer_of, tmp_path):
    layer_of(f"a: !!python/object/apply:os.mkdir ['{tmp_path}/ran']")
    assert not (tmp_path / "ran").exists()


def test_a_long_circle_and_a_long_chain_are_named(tmp_path):
    for n in range(70):
        (tmp_path / f"{n}.yaml").write_text(f"extends: {n + 1 if n < 69 else 67}")
    with pytest.raises(UserError, match=r"circle: 67.yaml → 68.yaml → 69.yaml → 67.yaml"):
        file_layers(find_config(f"{tmp_path}/67.yaml"))
    with pytest.raises(UserError, match="chain of more than 64"):
        file_layers(find_config(f"{tmp_path}/0.yaml"))


def test_dots_count_as_nesting():
    with pytest.raises(UserError, match="nested more than 8 deep"):
        settings(override_layer(["a." * 5000 + "b=1"]))


def test_the_later_of_two_overrides_wins_and_says_so(caplog):
    assert override_layer(["a=1", "b=2", "b=2", "a=3"]) == {"a": "3", "b": "2"}
    assert caplog.messages == ["a is given more than once; using the later value, '3'"]


@pytest.mark.parametrize("text", ["x,layer_[01]", "[x, 'layer_[01]']"])
def test_an_item_of_a_list_keeps_its_brackets(text):
    assert settings({"a.names": text}).names == ("x", "layer_[01]")


@pytest.mark.parametrize("seed", range(25))
def test_a_value_reads_the_same_from_a_file_and_from_an_override(seed, layer_of):
    rng = random.Random(seed)

    def word(letters="ab1é語"):
        return rng.choice(["no", "007", "1e3", "".join(rng.choices(letters, k=5))])

    count, rate, flag = rng.randrange(1, 10**7), rng.lognormvariate(0, 9), rng.random() < 0.5
    text, names, name = word(": =#,'\"é\t[*") + ": ", (word(), word()), word()
    spellings = {
        "a.count": rng.choice([f"{count}", f"{count:_}", f"{count:.9e}"]),
        "a.rate": rng.choice([repr(rate), f"{rate:.17E}"]),
        "a.flag": rng.choice([["no", "False", "off", "0"], ["yes", "TRUE", "on", "1"]][flag]),
        "a.mode": "no",
        "a.table.1": name,
    }
    expected = Section(count, rate, flag, text, names, "no", {"1": name})
    overrides = [f"{key}={value}" for key, value in spellings.items()]
    overrides += [f"a.text={text}", f"a.names={','.join(names)}"]
    assert settings(override_layer(rng.sample(overrides, len(overrides)))) == expected
    typed = "".join(f"{key}: {value}\n" for key, value in spellings.items())
    dumped = yaml.safe_dump({"a": {"text": text, "names": list(names)}}, allow_unicode=flag)
    assert settings(layer_of(typed + dumped)) == expected


def test_any_damage_to_a_file_is_read_or_refused_cleanly(layer_of):
    rng, refused = random.Random(0), 0
    clean = b"a:\n  count: &n 3\n  rate: *n\n  text: 'x: '\n  names: [b, c]\n  table: {1: d}\n"
    for _ in range(300):
        content = bytearray(clean)
        for _ in range(rng.randint(1, 2)):
            content[rng.randrange(len(content))] = rng.choice(b" \n\t:-[]{}&*!|'\"#.,?%0\0\xe9")
        try:
            settings(layer_of(bytes(content)))
        except UserError as error:
            assert "\n" not in str(error)
            refused += 1
    assert 150 < refused < 290


def test_a_repeated_section_is_named_and_loses_no_key(layer_of, caplog):
    assert layer_of("a: {b: 1}\nc: 2\na: {d: 3}") == {"a.b": "1", "c": "2", "a.d": "3"}
    assert "line 3: the section 'a' is there twice" in caplog.text
