"""The `bucket` fixture, which every test can use. Mark such a test `pod`."""

import asyncio
import types

import pytest
from etils.epath import gpath

ETILS_BACKEND = gpath._GPath._backend


@property
def only_local_backend(path):
    """Fails any `gs://` path that etils would serve itself, through TensorFlow or its own gcsfs."""
    assert "://" not in str(path), f"etils was left to open {path}"
    return ETILS_BACKEND.fget(path)


@pytest.fixture(scope="session")
def bucket_server(tmp_path_factory):
    from tests.buckets.emulator import serving

    with serving(tmp_path_factory.mktemp("no_credentials")) as bucket:
        yield bucket


@pytest.fixture
def bucket(bucket_server, monkeypatch):
    """An empty bucket with no faults. In this process, gcsfs retries without waiting."""
    hurried = types.SimpleNamespace(**vars(asyncio) | {"sleep": lambda _: asyncio.sleep(0)})
    monkeypatch.setattr("gcsfs.retry.asyncio", hurried)
    monkeypatch.setattr(gpath._GPath, "_backend", only_local_backend)
    bucket_server.reset()
    return bucket_server
