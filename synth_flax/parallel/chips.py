"""The makers' figures for known chips."""

from typing import NamedTuple

GIB = 2**30


class Chip(NamedTuple):
    """For one JAX device: dense bfloat16 FLOP/s, and bytes of memory."""

    peak_flops: float
    memory: int


CHIPS = {
    "TPU v4": Chip(275e12, 32 * GIB),
    "TPU v5 lite": Chip(197e12, 16 * GIB),
    "TPU v5e": Chip(197e12, 16 * GIB),
    "TPU v5": Chip(459e12, 95 * GIB),
    "TPU v5p": Chip(459e12, 95 * GIB),
    "TPU v6 lite": Chip(918e12, 32 * GIB),
    "TPU v6e": Chip(918e12, 32 * GIB),
    "NVIDIA A100-SXM4-40GB": Chip(312e12, 40 * GIB),
    "NVIDIA A100-SXM4-80GB": Chip(312e12, 80 * GIB),
    "NVIDIA H100 80GB HBM3": Chip(989e12, 80 * GIB),
    "NVIDIA H200": Chip(989e12, 140 * GIB),
}
