"""Layer norm of `dropout(input) + residual`. A tensor that is None is left out when the kernel is compiled."""

import triton
import triton.language as tl

from pretrain.models.optimized.cuda.kernels.dropout import column_keys, is_kept, row_keys


@triton.jit(do_not_specialize=["count", "seed", "threshold"])
def forward(
    input: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    statistics: tl.tensor,
    output: tl.tensor,
    count: tl.tensor,
    epsilon: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    factor: tl.tensor,
    DROPS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    places, is_inside = rows * SIZE + columns, (rows < count) & (columns < SIZE)
    x = tl.load(input + places, is_inside, 0.0).to(tl.float32)
    if DROPS:
        x = tl.where(is_kept(row_keys(seed, rows), column_keys(seed, columns), threshold), x * factor, 0.0)
    if residual is not None:
        rounded = (x + tl.load(residual + places, is_inside, 0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + places, rounded, is_inside)
        x = rounded.to(tl.float32)  # as the backward pass will read it
    mean = tl.sum(x, 1, keep_dims=True) / SIZE
    x = tl.where(columns < SIZE, x - mean, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + epsilon)
    tl.store(statistics + 2 * rows, mean, rows < count)
    tl.store(statistics + 2 * rows + 1, inverse_deviation, rows < count)
    x *= inverse_deviation * tl.load(weight + columns, columns < SIZE).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + columns, columns < SIZE).to(tl.float32)
    tl.store(output + places, x, is_inside)


@triton.jit(do_not_specialize=["count", "seed", "threshold"])
def backward(
    total: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    of_output: tl.tensor,
    of_total: tl.tensor,
    for_residual: tl.tensor,
    for_input: tl.tensor,
    by_program: tl.tensor,
    count: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    factor: tl.tensor,
    DROPS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program also leaves its rows' sums for the gradients of the weight and the bias in `by_program`."""
    columns = tl.arange(0, COLUMNS)[None, :]
    scales = tl.load(weight + columns, columns < SIZE, 0.0).to(tl.float32)
    for_weight, for_bias = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    keys = column_keys(seed, columns)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        places, is_inside = rows * SIZE + columns, (rows < count) & (columns < SIZE)
        x = tl.load(total + places, is_inside, 0.0).to(tl.float32)
        incoming = tl.load(of_output + places, is_inside, 0.0).to(tl.float32)
        if of_total is not None:
            passing = tl.load(of_total + places, is_inside, 0.0)
        inverse_deviation = tl.load(statistics + 2 * rows + 1, rows < count, 0.0)
        x = (x - tl.load(statistics + 2 * rows, rows < count, 0.0)) * inverse_deviation
        for_weight += incoming * x
        for_bias += incoming
        incoming *= scales
        along_x, mean = tl.sum(incoming * x, 1, keep_dims=True) / SIZE, tl.sum(incoming, 1, keep_dims=True) / SIZE
        result = (incoming - x * along_x - mean) * inverse_deviation
        if of_total is not None:
            result += passing.to(tl.float32)
        tl.store(for_residual + places, result, is_inside)
        if DROPS:
            result = tl.where(is_kept(row_keys(seed, rows), keys, threshold), result * factor, 0.0)
        if for_input is not None:
            tl.store(for_input + places, result, is_inside)
    sums = by_program + tl.program_id(0) * 2 * SIZE + columns
    tl.store(sums, tl.sum(for_weight, 0, keep_dims=True), columns < SIZE)
    tl.store(sums + SIZE, tl.sum(for_bias, 0, keep_dims=True), columns < SIZE)
