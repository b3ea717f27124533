"""Dropout masks from a hash of the seed and the position, so that the backward pass needs no stored mask."""

import triton
import triton.language as tl


@triton.jit
def _mixed(bits: tl.tensor) -> tl.tensor:
    """MurmurHash3's finalizer."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def row_keys(seed: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return _mixed(_mixed(rows.to(tl.uint32)) ^ seed.to(tl.uint32))


@triton.jit
def column_keys(seed: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return _mixed(_mixed(columns.to(tl.uint32) ^ 0xFFFFFFFF) + _mixed(seed.to(tl.uint32)))


@triton.jit
def is_kept(row_keys: tl.tensor, column_keys: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Three operations for each value, where Philox takes dozens. Any three values are independent."""
    return (row_keys ^ column_keys) * 0x9E3779B1 >= threshold.to(tl.uint32) * 2
