import os

# Before any import of JAX or TFDS, whose defaults look for cloud services.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["NO_GCE_CHECK"] = "true"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
# The tests' programs are tiny, so their time goes on compiling.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared_data():
    if "SYNTH_FLAX_DATA" not in os.environ:
        pytest.skip("SYNTH_FLAX_DATA does not name a folder of real data")
    return Path(os.environ["SYNTH_FLAX_DATA"]).resolve()
