import pytest

from synth_flax.data.config import DataConfig
from synth_flax.data.records import Layout
from synth_flax.data.sources.resolve import open_source
from synth_flax.errors import UserError

LABELLED = Layout(("text",), optional=("label",))


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def records():
    def records(source, layout=LABELLED, **settings):
        parts = open_source(str(source), layout, DataConfig(**settings))
        return [record for part in parts for record in part.read()]

    return records


@pytest.fixture
def fields(records):
    return lambda *args, **settings: [record.fields for record in records(*args, **settings)]


@pytest.fixture
def refusal(records):
    """The message with which reading fails, which is always one line."""

    def refusal(*args, **settings):
        with pytest.raises(UserError) as caught:
            records(*args, **settings)
        assert "\n" not in str(caught.value)
        return str(caught.value)

    return refusal
