import pytest
from etils.epath import gpath

from tests.buckets.fixtures import bucket, bucket_server  # noqa: F401


@pytest.fixture(autouse=True)
def with_tensorflow(monkeypatch):
    """Fails any `gs://` path that etils would serve itself, through TensorFlow or its own gcsfs."""
    served = gpath._GPath._backend.fget

    def local_only(path):
        assert "://" not in str(path), f"etils was left to open {path}"
        return served(path)

    monkeypatch.setattr(gpath._GPath, "_backend", property(local_only))
