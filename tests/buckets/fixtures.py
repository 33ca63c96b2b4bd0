"""The `bucket` fixture, which every test can use. Mark such a test `pod`."""

import asyncio
import types

import pytest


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
    bucket_server.reset()
    return bucket_server
