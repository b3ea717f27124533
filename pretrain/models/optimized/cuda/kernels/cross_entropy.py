"""The two passes over the logits that cross-entropy needs. Rows may be a slice of those of a padded vocabulary."""

import triton
import triton.language as tl


@triton.jit
def log_sums(logits: tl.tensor, result: tl.tensor, size: tl.tensor, stride: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = logits + tl.program_id(0).to(tl.int64) * stride
    largest, total = -3.0e38, 0.0  # finite, since a whole block may be -inf
    for first in range(0, size, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        if first + BLOCK <= size:  # a mask that may end anywhere would make each load a scalar one
            values = tl.load(row + columns).to(tl.float32)
        else:
            values = tl.load(row + columns, columns < size, float("-inf")).to(tl.float32)
        before, largest = largest, tl.maximum(largest, tl.max(values))
        total = total * tl.exp(before - largest) + tl.sum(tl.exp(values - largest))
    tl.store(result + 2 * tl.program_id(0), largest)
    tl.store(result + 2 * tl.program_id(0) + 1, tl.log(total))


@triton.jit
def backward(
    logits: tl.tensor,
    labels: tl.tensor,
    log_sums: tl.tensor,
    factors: tl.tensor,
    result: tl.tensor,
    size: tl.tensor,
    stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    columns = first + tl.arange(0, BLOCK)
    places = row * stride + columns
    if first + BLOCK <= size:
        values = tl.load(logits + places)
    else:
        values = tl.load(logits + places, columns < size, float("-inf"))
    probabilities = tl.exp(values.to(tl.float32) - tl.load(log_sums + 2 * row) - tl.load(log_sums + 2 * row + 1))
    gradient = tl.where(columns == tl.load(labels + row), probabilities - 1, probabilities) * tl.load(factors + row)
    tl.store(result + places, gradient, columns < stride)
