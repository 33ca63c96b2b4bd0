"""The serialised examples in a TFDS shard file, read without TensorFlow."""

import os
import struct
from collections.abc import Iterator
from typing import BinaryIO, cast

import google_crc32c
from etils import epath

from synth_flax.errors import UserError

_ARRAY_RECORDS_AT_ONCE = 256
# A TFRecord is its length, that length's checksum, its bytes, and their checksum.
_TFRECORD_HEADER = struct.Struct("<8sI")
_CHECKSUM = struct.Struct("<I")


def read_array_record(path: epath.Path, start: int, stop: int) -> Iterator[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader

    try:
        reader = ArrayRecordReader(os.fspath(path), "max_parallelism:0")
        try:
            if reader.num_records() < stop:
                raise UserError(f"{path}: damaged shard: it has fewer than {stop} records")
            for first in range(start, stop, _ARRAY_RECORDS_AT_ONCE):
                yield from reader.read(first, min(first + _ARRAY_RECORDS_AT_ONCE, stop))
        finally:
            reader.close()
    except RuntimeError as error:
        raise UserError(f"{path}: damaged shard: {str(error).splitlines()[0]}") from None


def read_tfrecord(path: epath.Path, start: int, stop: int) -> Iterator[bytes]:
    with cast(BinaryIO, path.open("rb")) as file:
        for index in range(stop):
            try:
                length, checksum = _TFRECORD_HEADER.unpack(file.read(_TFRECORD_HEADER.size))
                _verify(length, checksum)
                record = file.read(int.from_bytes(length, "little"))
                _verify(record, *_CHECKSUM.unpack(file.read(_CHECKSUM.size)))
            except (struct.error, ValueError):
                raise UserError(
                    f"{path}, record {index + 1}: damaged shard: cut short, or a wrong checksum"
                ) from None
            if index >= start:
                yield record


def _verify(content: bytes, checksum: int) -> None:
    crc = google_crc32c.value(content)
    masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
    if masked != checksum:
        raise ValueError("wrong checksum")


SHARD_READERS = {"array_record": read_array_record, "tfrecord": read_tfrecord}
