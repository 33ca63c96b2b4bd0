"""Paths that may be local or in a bucket (`gs://`)."""

import os
import uuid

from etils import epath


def is_remote(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def absolute(path: epath.PathLike) -> epath.Path:
    return epath.Path(path if is_remote(path) else os.path.abspath(os.path.expanduser(path)))


def write_whole(path: epath.Path, content: bytes) -> None:
    """Writes so that a reader, or a crash, finds the whole file or the one before it."""
    if is_remote(path):  # A bucket's objects appear whole.
        path.write_bytes(content)
        return
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def cache_root() -> epath.Path:
    """Where tokens and compiled programs are kept between runs."""
    return absolute(os.environ.get("SYNTH_FLAX_CACHE", "~/.cache/synth_flax"))
