"""Attention over a packed row on a GPU, with dropout, a sliding window and rotary embeddings.

PyTorch's flash attention pads short sequences and narrow windows to large tiles, and sums gradients atomically.
"""

from typing import Any, NamedTuple

import torch

from pretrain.models.batch import Boundaries
from pretrain.models.optimized import cuda
from pretrain.models.optimized.attention import Options
from pretrain.models.optimized.dropout import draw

HEAD_SIZES = (16, 32, 64)

_UNLIMITED = 2**30


class _Tiling(NamedTuple):
    tile: int
    step: int
    warps: int
    stages: int


# By kernel, without and with a window, which leaves fewer tiles to prefetch. These sizes have not been tuned on a GPU.
_TILINGS = {
    "forward": (_Tiling(64, 64, 4, 3), _Tiling(64, 64, 4, 2)),
    "backward_to_queries": (_Tiling(64, 64, 4, 3), _Tiling(64, 64, 4, 2)),
    "backward_to_keys_and_values": (_Tiling(64, 64, 4, 3), _Tiling(64, 64, 4, 2)),
}


def takes(heads: torch.Tensor, rows: Boundaries) -> bool:
    return cuda.takes(heads) and heads.dtype != torch.float32 and heads.shape[-1] in HEAD_SIZES and not rows.prefixes


class CudaAttention(torch.autograd.Function):
    """Its arguments are those of `CpuAttention`, but only one tensor of [T, 3, heads, head size] can be rotated."""

    @staticmethod
    def forward(
        ctx: Any, rows: Boundaries, options: Options, rotation: tuple[torch.Tensor, ...] | None, *inputs: torch.Tensor
    ) -> torch.Tensor:
        inputs = tuple(tensor.contiguous() for tensor in inputs)
        q, k, v = inputs[0].unbind(1) if rotation else inputs
        tokens, heads, size = q.shape
        if tokens != sum(rows.lengths) or any(table.shape != (tokens, size) for table in rotation or ()):
            raise ValueError("The attention's inputs do not fit the row of sequences.")
        ctx.rotation = tuple(table.contiguous() for table in rotation) if rotation else (None, None)
        if rotation:
            rotated, block = torch.empty_like(inputs[0]), cuda.next_power_of_two(3 * heads)
            cuda.run("attention.rotate", (tokens,), inputs[0], *ctx.rotation, rotated, heads, size, block, num_warps=1)
            q, k, v = rotated.unbind(1)
        ctx.rows, ctx.options, ctx.dropout = rows, options, draw(options.dropout)
        output, log_sums = q.new_empty(q.shape), q.new_empty(tokens * heads, dtype=torch.float32)
        _run(ctx, "forward", q, k, v, output, log_sums)
        ctx.save_for_backward(q, k, v, output, log_sums)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        q, k, v, output, log_sums = ctx.saved_tensors
        is_joined = ctx.rotation[0] is not None
        results = [q.new_empty(len(q), 3, *q.shape[1:])] if is_joined else [q.new_empty(q.shape) for _ in "qkv"]
        for_q, for_k, for_v = results[0].unbind(1) if is_joined else results
        shared = gradients[0].contiguous(), log_sums, torch.empty_like(log_sums), *ctx.rotation
        _run(ctx, "backward_to_queries", q, k, v, output, *shared, for_q)
        _run(ctx, "backward_to_keys_and_values", q, k, v, *shared, for_k, for_v)
        return None, None, None, *results


def _run(ctx: Any, name: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *tensors: torch.Tensor) -> None:
    options, (_, heads, size) = ctx.options, q.shape
    tiling, reach = _TILINGS[name][options.reach is not None], _UNLIMITED if options.reach is None else options.reach
    tiles = ctx.rows.tiles(tiling.tile)
    cuda.run(
        f"attention.{name}",
        (len(tiles) * heads,),
        *(q, k, v, *tensors, tiles, float(options.scale), reach, 0 if options.causal else reach),
        *(*cuda.dropout_arguments(ctx.dropout), heads, size, q.stride(0)),
        BANDED=options.causal or options.reach is not None,
        DROPS=bool(options.dropout),
        TILE=tiling.tile,
        STEP=tiling.step,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
