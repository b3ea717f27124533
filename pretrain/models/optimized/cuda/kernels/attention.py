"""Flash attention over a packed row. A program takes one head of one tile, which is some tokens of one sequence.

The backward pass has a kernel for the queries and one for the keys and values. That repeats two matmuls, but needs no
atomic additions, so it gives the same bits in every run. Scores are in units of log2.
"""

import triton
import triton.language as tl

from pretrain.models.optimized.cuda.kernels.dropout import column_keys, is_kept, row_keys

_LOG2_E = tl.constexpr(1.4426950408889634)
# Triton would otherwise compile again for values that are 1 or a multiple of 16.
_CHANGING = ["before", "after", "seed", "threshold", "heads"]


@triton.jit
def _tile(tiles: tl.tensor, heads: tl.tensor) -> tuple[tl.tensor, ...]:
    """The head, the sequence's start and length, and the tile's first position in the sequence."""
    entry = tiles + 3 * (tl.program_id(0) // heads)
    return tl.program_id(0) % heads, tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def _load(head: tl.tensor, stride: tl.tensor, at: tl.tensor, length: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(head + at[:, None] * stride + tl.arange(0, SIZE)[None, :], at[:, None] < length, 0.0)


@triton.jit
def _store(head: tl.tensor, stride: tl.tensor, at: tl.tensor, length: tl.tensor, values: tl.tensor) -> None:
    tl.store(head + at[:, None] * stride + tl.arange(0, values.shape[1])[None, :], values, at[:, None] < length)


@triton.jit
def _is_allowed(
    queries: tl.tensor, keys: tl.tensor, length: tl.tensor, before: tl.tensor, after: tl.tensor, BANDED: tl.constexpr
) -> tl.tensor:
    allowed = keys < length
    if BANDED:
        allowed = allowed & (keys >= queries - before) & (keys <= queries + after)
    return allowed


@triton.jit
def _unrotated(
    gradient: tl.tensor, cos: tl.tensor, sin: tl.tensor, start: tl.tensor, at: tl.tensor, length: tl.tensor
) -> tl.tensor:
    """From the gradient of rotated queries or keys to that of the projection's output."""
    if cos is not None:
        ROWS: tl.constexpr = gradient.shape[0]
        SIZE: tl.constexpr = gradient.shape[1]
        cosines = _load(cos + start * SIZE, SIZE, at, length, SIZE // 2).to(tl.float32)
        sines = _load(sin + start * SIZE, SIZE, at, length, SIZE // 2).to(tl.float32)
        x, y = gradient.reshape(ROWS, 2, SIZE // 2).permute(0, 2, 1).split()
        gradient = tl.join(x * cosines + y * sines, y * cosines - x * sines).permute(0, 2, 1).reshape(ROWS, SIZE)
    return gradient


@triton.jit
def rotate(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    rotated: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One token's queries and keys, in which a head's two halves make pairs.

    Its values are copied, so that the backward pass does not keep `qkv` alive.
    """
    token, heads, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[:, None], tl.arange(0, SIZE // 2)[None, :]
    cosines = tl.load(cos + token * SIZE + pairs).to(tl.float32)
    sines = tl.load(sin + token * SIZE + pairs).to(tl.float32)
    places, is_inside, turns = (token * 3 * HEADS + heads) * SIZE + pairs, heads < 3 * HEADS, heads < 2 * HEADS
    x = tl.load(qkv + places, is_inside).to(tl.float32)
    y = tl.load(qkv + places + SIZE // 2, is_inside).to(tl.float32)
    tl.store(rotated + places, tl.where(turns, x * cosines - y * sines, x), is_inside)
    tl.store(rotated + places + SIZE // 2, tl.where(turns, y * cosines + x * sines, y), is_inside)


@triton.jit(do_not_specialize=_CHANGING)
def forward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    factor: tl.tensor,
    heads: tl.tensor,
    SIZE: tl.constexpr,
    stride: tl.tensor,
    BANDED: tl.constexpr,
    DROPS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """If `BANDED`, a query sees only the keys from `before` tokens before it to `after` tokens after it."""
    head, start, length, first = _tile(tiles, heads)
    at = first + tl.arange(0, TILE)
    queries = _load(q + start * stride + head * SIZE, stride, at, length, SIZE)
    k += start * stride + head * SIZE
    v += start * stride + head * SIZE
    own_keys = row_keys(seed, (start + at) * heads + head)
    largest = tl.full((TILE,), -1.0e30, tl.float32)  # finite, since a query may see no key of a step
    total, mixed = tl.zeros((TILE,), tl.float32), tl.zeros((TILE, SIZE), tl.float32)
    scale *= _LOG2_E
    for step in range(tl.maximum(first - before, 0), tl.minimum(first + TILE + after, length), STEP):
        others = step + tl.arange(0, STEP)
        scores = tl.dot(queries, _load(k, stride, others, length, SIZE).T)
        if BANDED or step + STEP > length:
            allowed = _is_allowed(at[:, None], others[None, :], length, before, after, BANDED)
            scores = tl.where(allowed, scores, float("-inf"))
        now = tl.maximum(largest, tl.max(scores, 1) * scale)
        weights, shrinking = tl.exp2(scores * scale - now[:, None]), tl.exp2(largest - now)
        largest, total = now, total * shrinking + tl.sum(weights, 1)
        if DROPS:
            weights = tl.where(is_kept(own_keys[:, None], column_keys(seed, others)[None, :], threshold), weights, 0.0)
        values = _load(v, stride, others, length, SIZE)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * shrinking[:, None])
    _store(output + (start * heads + head) * SIZE, heads * SIZE, at, length, mixed * (factor / total)[:, None])
    tl.store(log_sums + start * heads + head * length + at, largest + tl.log2(total), at < length)


@triton.jit(do_not_specialize=_CHANGING)
def backward_to_queries(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    output: tl.tensor,
    of_output: tl.tensor,
    log_sums: tl.tensor,
    products: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    for_q: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    factor: tl.tensor,
    heads: tl.tensor,
    SIZE: tl.constexpr,
    stride: tl.tensor,
    BANDED: tl.constexpr,
    DROPS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """It also fills `products`, with the dot product of each output and its gradient."""
    head, start, length, first = _tile(tiles, heads)
    at = first + tl.arange(0, TILE)
    queries = _load(q + start * stride + head * SIZE, stride, at, length, SIZE)
    incoming = _load(of_output + (start * heads + head) * SIZE, heads * SIZE, at, length, SIZE)
    outputs = _load(output + (start * heads + head) * SIZE, heads * SIZE, at, length, SIZE)
    log_sum = tl.load(log_sums + start * heads + head * length + at, at < length, 0.0)
    product = tl.sum(outputs.to(tl.float32) * incoming.to(tl.float32), 1)
    tl.store(products + start * heads + head * length + at, product, at < length)
    k += start * stride + head * SIZE
    v += start * stride + head * SIZE
    own_keys = row_keys(seed, (start + at) * heads + head)
    result = tl.zeros((TILE, SIZE), tl.float32)
    for step in range(tl.maximum(first - before, 0), tl.minimum(first + TILE + after, length), STEP):
        others = step + tl.arange(0, STEP)
        keys = _load(k, stride, others, length, SIZE)
        scores = tl.dot(queries, keys.T)
        of_weights = tl.dot(incoming, _load(v, stride, others, length, SIZE).T)
        weights = tl.exp2(scores * (scale * _LOG2_E) - log_sum[:, None])
        if BANDED or step + STEP > length:
            weights = tl.where(_is_allowed(at[:, None], others[None, :], length, before, after, BANDED), weights, 0.0)
        if DROPS:
            kept = is_kept(own_keys[:, None], column_keys(seed, others)[None, :], threshold)
            of_weights = tl.where(kept, of_weights * factor, 0.0)
        result = tl.dot((weights * (of_weights - product[:, None])).to(keys.dtype), keys, result)
    result = _unrotated(result * scale, cos, sin, start, at, length)
    _store(for_q + start * stride + head * SIZE, stride, at, length, result)


@triton.jit(do_not_specialize=_CHANGING)
def backward_to_keys_and_values(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    of_output: tl.tensor,
    log_sums: tl.tensor,
    products: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    for_k: tl.tensor,
    for_v: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    factor: tl.tensor,
    heads: tl.tensor,
    SIZE: tl.constexpr,
    stride: tl.tensor,
    BANDED: tl.constexpr,
    DROPS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Here rows are keys and columns are queries. A query past the end has a gradient of zero, and so adds nothing."""
    head, start, length, first = _tile(tiles, heads)
    at = first + tl.arange(0, TILE)
    keys = _load(k + start * stride + head * SIZE, stride, at, length, SIZE)
    values = _load(v + start * stride + head * SIZE, stride, at, length, SIZE)
    q += start * stride + head * SIZE
    of_output += (start * heads + head) * SIZE
    log_sums += start * heads + head * length
    products += start * heads + head * length
    own_keys = column_keys(seed, at)
    of_keys, of_values = tl.zeros((TILE, SIZE), tl.float32), tl.zeros((TILE, SIZE), tl.float32)
    for step in range(tl.maximum(first - after, 0), tl.minimum(first + TILE + before, length), STEP):
        others = step + tl.arange(0, STEP)
        queries = _load(q, stride, others, length, SIZE)
        incoming = _load(of_output, heads * SIZE, others, length, SIZE)
        log_sum = tl.load(log_sums + others, others < length, 0.0)
        product = tl.load(products + others, others < length, 0.0)
        scores, of_weights = tl.dot(keys, queries.T), tl.dot(values, incoming.T)
        weights = tl.exp2(scores * (scale * _LOG2_E) - log_sum[None, :])
        if BANDED:
            weights = tl.where(_is_allowed(others[None, :], at[:, None], length, before, after, BANDED), weights, 0.0)
        used = weights
        if DROPS:
            kept = is_kept(row_keys(seed, (start + others) * heads + head)[None, :], own_keys[:, None], threshold)
            used, of_weights = tl.where(kept, weights, 0.0), tl.where(kept, of_weights * factor, 0.0)
        of_values = tl.dot(used.to(values.dtype), incoming, of_values)
        of_keys = tl.dot((weights * (of_weights - product[None, :])).to(keys.dtype), queries, of_keys)
    of_keys = _unrotated(of_keys * scale, cos, sin, start, at, length)
    _store(for_k + start * stride + head * SIZE, stride, at, length, of_keys)
    _store(for_v + start * stride + head * SIZE, stride, at, length, of_values * factor)
