"""Builds a TFDS data set that is not on disk yet."""

import contextlib
import inspect
import sys
from importlib.util import find_spec
from typing import Any

from synth_flax.data.sources.tfds import (
    INSTALL_EXTRA,
    data_dir,
    find_prepared,
    first_line,
    parse_source,
)
from synth_flax.errors import UserError, require_known


def prepare_tfds(source: str) -> None:
    """Downloads the set and writes it as ArrayRecord, unless it is there in any format."""
    import tensorflow_datasets as tfds

    name, _ = parse_source(source)
    if find_prepared(name) is not None:
        return
    _require_libraries(source, _builder_class(name))
    try:
        builder = tfds.builder(name, data_dir=data_dir(), file_format="array_record")
    except (ValueError, AssertionError) as error:  # An unknown config or version.
        raise UserError(f"{source}: {first_line(error)}") from None
    try:
        with contextlib.redirect_stdout(sys.stderr):  # TFDS prints its progress.
            # TFDS's own bucket holds only TFRecord copies.
            config = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=config)
    except (OSError, tfds.download.DownloadError) as error:
        raise UserError(f"could not prepare {source}: {first_line(error)}") from None


def _builder_class(name: str) -> Any:
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core import registered

    bare_name = name.partition("/")[0].partition(":")[0]
    try:
        return registered.imported_builder_cls(bare_name)
    except registered.DatasetNotFoundError:
        require_known("TFDS data set", bare_name, tfds.list_builders(with_community_datasets=False))
        raise


def _require_libraries(source: str, builder_class: Any) -> None:
    """TFDS's own builders would find these missing only after the download."""
    if not builder_class.__module__.startswith("tensorflow_datasets."):
        return
    needed = ["tensorflow"]
    # TFDS has no flag for it: a builder uses Beam by returning its transforms.
    if "apache_beam" in inspect.getsource(sys.modules[builder_class.__module__]):
        needed.append("apache_beam")
    if missing := [library for library in needed if find_spec(library) is None]:
        raise UserError(f"preparing {source} needs {' and '.join(missing)}: {INSTALL_EXTRA}")
