"""Runs each page's commands and snippets in order, on made-up files and with tiny models.

Left out: those for a pod or that download a data set, `make`, and the race without PyTorch.
A comparison's whole grid is configured, and only its last point is trained.
"""

import re
import runpy
import shlex
from importlib.util import find_spec
from pathlib import Path

import pytest
from click.testing import CliRunner

from synth_flax.analysis.results import grid_points
from synth_flax.cli.main import main
from synth_flax.runtime.configuring import read_config
from synth_flax.synthesizers.registry import VARIANTS
from synth_flax.tasks.registry import TASKS
from tests.runs import TINY_GPT2, sentences, train_small, write_pairs, write_text
from tests.test_docs import PAGES, ROOT

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("devices")]
TINY = "model.width=32 model.head_dim=2 model.num_layers=1"
SHORT = "model.max_length=16 train.steps=1 train.batch_size=2 data.buckets=1 data.eval_limit=2"
BRIEF = "decode.long_prompt=window decode.max_new_tokens=2 decode.beam_size=1"
HASTY = "convert.tokens=16 convert.fit_steps=1 convert.match_steps=1 convert.gate_steps=1"
SMALLER = {
    "train": f"{SHORT} {BRIEF}",
    "compare": f"{SHORT} {BRIEF}",
    "convert": f"{SHORT} {BRIEF} {HASTY}",
    "evaluate": f"{BRIEF} data.eval_limit=2",
    "generate": BRIEF,
    "inspect": f"{BRIEF} --examples 1",
    "benchmark": "--length 4 --batch 1 --repeats 1 --variants random",
    "study/race.py": f"{TINY} {SHORT} train.steps=2 --gpt-steps 2",
}
SHRUNKEN_VALUES = {"convert.count=3": "convert.count=1"}
GLUE = {
    "SST-2": "sentence\tlabel\n" + "good\t1\nbad\t0\n",
    "CoLA": "a\t1\t\tgood\nb\t0\t*\tbad\n",
    "MRPC": "Quality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t1\t2\ta\tb\n0\t3\t4\tc\td\n",
    "RTE": "index\tsentence1\tsentence2\tlabel\n0\ta\tb\tentailment\n1\tc\td\tnot_entailment\n",
    "STS-B": "index\tsentence1\tsentence2\tscore\n0\ta\tb\t1.0\n1\tc\td\t4.2\n",
}


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """For the models on the Hub. The last is made when it is first wanted."""
    return {
        "hf:distilbert/distilgpt2": TINY_GPT2,
        "hf:HuggingFaceTB/SmolLM2-135M": TINY_GPT2.parent / "tiny_llama",
        "hf:google-t5/t5-small": tmp_path_factory.mktemp("t5"),
    }


def write_files():
    for name in ("book", "input", "words", "valid", "test"):
        write_text(Path(f"{name}.txt"))
    for stem in ("train", "val", "test_2016_flickr", "wmt"):
        write_text(Path(f"{stem}.en")), write_text(Path(f"{stem}.de"), seed=1)
    rows = [(1 + number % 4, text) for number, text in enumerate(sentences(40))]
    Path("reviews.csv").write_text("label,text\n" + "".join(f"{a},{b}\n" for a, b in rows), "utf-8")
    Path("train.csv").write_text("".join(f"{a},title,{b}\n" for a, b in rows), "utf-8")
    for name, separator in ("train.tsv", "\t"), ("test.csv", ","):
        Path(name).write_text("".join(f"{b}{separator}{a}\n" for a, b in rows), "utf-8")
    for task, table in GLUE.items():
        Path("glue", task).mkdir(parents=True)
        for split in ("train", "dev"):
            Path("glue", task, f"{split}.tsv").write_text(table)


def shrunken(words, stand_ins):
    for name, folder in stand_ins.items():
        if any(name in word for word in words) and not any(folder.iterdir()):
            keys = ["model.attention=dot_product", "model.num_layers=1", "train.steps=0"]
            train_small(folder, write_pairs(Path("pairs.jsonl")), *keys, "task=translation")
        words = [word.replace(name, str(folder)) for word in words]
    command, words = words[0], [SHRUNKEN_VALUES.get(word, word) for word in words]
    if command == "compare":
        words = last_point_only(words)
    is_new = command in ("train", "compare") and not any("init_from=" in word for word in words)
    has_model = is_new or (command == "benchmark" and words[1] != "layer")
    extra = f"{SMALLER.get(command, '')} {TINY * has_model}".split()
    if any(re.match(r"model\.attention=.*,", word) for word in words):
        extra.remove("model.num_layers=1")
    return [*words, *extra]


def last_point_only(words):
    places = [place + 1 for place, word in enumerate(words) if word == "--over"]
    points = grid_points([words[place] for place in places], {})
    fixed = [word for place, word in enumerate(words) if "=" in word and place not in places]
    for point in points:
        read_config(words[1], [*fixed, *(f"{key}={value}" for key, value in point.items())])
    last = {
        place: f"{key}=[{value}]"
        for place, (key, value) in zip(places, points[-1].items(), strict=True)
    }
    return [last.get(place, word) for place, word in enumerate(words)]


def run_line(line, stand_ins):
    program, *words = shlex.split(line, comments=True) or [""]
    if program not in ("synth-flax", "python") or "paper/" in line:
        return 0
    if "race.py" in line and find_spec("torch") is None:
        return 0
    words = [str(match) for word in words for match in expanded(word)]
    words, command = shrunken(words, stand_ins), main
    if program == "python":
        command = runpy.run_path(ROOT / words.pop(0))["main"]
    result = CliRunner().invoke(command, words, catch_exceptions=False)
    assert result.exit_code == 0, f"{line}\n{result.output}"
    return 1


def expanded(word):
    """As a shell expands a pattern of runs, of which only some have been trained."""
    return sorted(Path().glob(word)) if word.startswith("runs/") and "*" in word else [word]


def shell_lines(code):
    for name, value in re.findall(r"^(\w+)=(\S+)$", code, re.M):
        code = code.replace(f"${name}", value)
    return code.replace("\\\n", " ").split("\n")


def runnable(path):
    return re.findall(r"```(sh|python)\n(.*?)```", PAGES[path], re.S)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if runnable(page) and page.stem != "pods"], ids=lambda p: p.stem
)
def test_a_page_runs(page, stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for registry, registered in (TASKS, ["reverse", "delay"]), (VARIANTS, ["bounded", "keyed"]):
        for name in registered:  # So that what the page registers is removed afterwards.
            monkeypatch.setitem(registry, name, None)
            del registry[name]
    write_files()
    ran, names = 0, {}
    for language, code in runnable(page):
        if language == "sh":
            ran += sum(run_line(line, stand_ins) for line in shell_lines(code))
        elif file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
        else:
            exec(code, names)
            ran += 1
    assert ran
