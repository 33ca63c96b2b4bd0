import re
from pathlib import Path

import pytest

from synth_flax.settings.schema import all_keys
from synth_flax.tasks.registry import TASKS
from synth_flax.training.config import Config
from synth_flax.training.configuring import read_config

ROOT = Path(__file__).parent.parent
PAGES = {path: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def snippets(language, *pages):
    texts = [PAGES[ROOT / page] for page in pages] or PAGES.values()
    return [code for text in texts for code in re.findall(rf"```{language}\n(.*?)```", text, re.S)]


def test_the_reference_has_exactly_the_keys_and_tasks():
    documented = re.findall(
        r"`([\w.]+)`", "".join(re.findall(r"^\|[^|]*", PAGES[ROOT / "docs/config.md"], re.M))
    )
    assert sorted(documented) == sorted(all_keys(Config))
    assert [name for name in TASKS if f"`{name}`" not in PAGES[ROOT / "docs/tasks.md"]] == []


def test_links_lead_to_a_page_and_a_heading():
    for path, text in PAGES.items():
        for page, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            headings = re.findall(r"^#+ (.*)", PAGES[path.parent / page if page else path], re.M)
            assert not anchor or anchor in [h.lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize(
    "code", snippets("python", "README.md", "docs/attention.md"), ids=["layer", "cache"]
)
def test_the_layer_snippets_run(code):
    names = {}
    exec(code, names)
    assert names["y"].shape[0] == 2 and names["jax"].numpy.isfinite(names["y"]).all()


def test_the_yaml_snippets_are_configs(tmp_path):
    tasks = []
    for code in snippets("yaml"):
        (tmp_path / "a.yaml").write_text(code)
        tasks.append(read_config(str(tmp_path / "a.yaml")).task)
    assert sorted(tasks) == ["glue/sst2+glue/rte+translation", "language_modeling"]
