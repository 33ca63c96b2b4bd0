"""What a reader can read past with `data.skip_bad_rows`, and what it never can."""

import random

import pytest

from synth_flax.data.records import Layout, Skipped
from synth_flax.errors import UserError

PAIR = Layout(("source",), optional=("target",))
DIALOGUE = Layout(("turns",), text_files="parlai")
# A header, a good row with a place for its number, and bad rows.
FORMATS = {
    "a.csv": (b"source,target\n", b'%d,"x\ny"\n', [b"a\n", b"a,b,c\n", b'"a" b,c\n', b"\xe9,b\n"]),
    "a.jsonl": (b"", b'{"source": "%d"}\n', [b'{"source"\n', b"{}\n", b'{"source": "\xe9"}\n']),
    "a.txt": (b"", b"%d\n", [b"caf\xe9\n"]),
    "a.chat": (b"", b"1 %d\tx\n", [b"1 a\tb\nc\n3 d\te\n", b"1 a\n", b"1 \xe9\tb\n"]),
}


def layout_for(name):
    return DIALOGUE if name == "a.chat" else PAIR


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("seed", range(5))
def test_bad_rows_anywhere_cost_only_themselves(name, seed, write, records, fields, refusal):
    rng, (header, good, bad), layout = random.Random(seed), FORMATS[name], layout_for(name)
    rows = [good % number for number in range(10)]
    expected = fields(write(name, header + b"".join(rows)), layout)
    for row in bad * 2:
        rows.insert(rng.randint(0, len(rows)), row)
    path, skipped = write(name, header + b"".join(rows)), Skipped()
    found = skipped.good(records(path, layout, skip_bad_rows=True))
    assert [record.fields for record in found] == expected
    assert skipped == Skipped(2 * len(bad), first=refusal(path, layout))


def test_a_bad_line_takes_its_partner_along(write, records):
    first, second = write("a.en", b"one\ntwo\nthree"), write("a.fr", b"un\nd\xe9ux\ntrois")
    one, bad, three = records(f"{first},{second}", PAIR, skip_bad_rows=True)
    assert (one.fields["target"], three.fields["target"]) == ("un", "trois")
    assert str(bad).startswith(f"{second}, line 2: not valid UTF-8")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'source\n"open\nb\nc\n', "line 2: a quote is not closed"),
        ("a.csv", "body\na\n", "no column 'source'"),
        ("a.txt", "a\nb\n".encode("utf-16"), "not valid UTF-8"),
        ("a.json", '[\n{"source": "a"}\n{"source": "b"}\n]', "row 1: broken JSON"),
    ],
)
def test_a_fault_of_the_whole_file_is_not_skipped(name, content, message, write, refusal):
    assert message in refusal(write(name, content), PAIR, skip_bad_rows=True)


@pytest.mark.parametrize("name", FORMATS)
def test_any_damage_is_read_or_refused_in_a_line_that_names_the_file(name, write, records):
    rng, (header, good, _), refused = random.Random(0), FORMATS[name], 0
    for _ in range(100):
        content = bytearray(header + good % 1 + good % 2)
        for _ in range(rng.randint(1, 3)):
            content[rng.randrange(len(content))] = rng.choice(b' ,;\t"\r\n\\{[1\0\xff')
        path = write(name, bytes(content))
        try:
            records(path, layout_for(name), skip_bad_rows=rng.random() < 0.5)
        except UserError as error:
            assert str(error).startswith(str(path)) and "\n" not in str(error)
            refused += 1
    assert 0 < refused < 100
