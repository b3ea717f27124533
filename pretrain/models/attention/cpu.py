"""Attention over many short sequences on a CPU, with its backward pass written out to spare copies and small calls.

PyTorch's own CPU kernel takes four times as long in bf16, and with dropout it falls back to fp32.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from pretrain.models.optimized.dropout import kept_at_random

# oneDNN compiles a bf16 product for each new shape. Below so many scores, that takes longer than the work in fp32.
_FEWEST_SCORES_FOR_BF16 = 40_000

Runs = Sequence[tuple[int, int]]


class CpuAttention(torch.autograd.Function):
    """Takes and gives [T, heads, head size]. `visible(length)` says which keys each query sees, or None for all."""

    @staticmethod
    def forward(
        ctx: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        runs: Runs,
        scale: float,
        rate: float,
        visible: Callable[[int], torch.Tensor | None],
    ) -> torch.Tensor:
        output, saved = v.new_empty(v.shape), []
        is_kept, boost = kept_at_random(q.shape[1] * sum(count * length**2 for count, length in runs), rate)
        with torch.autocast("cpu", enabled=False):
            for *inputs, target in _by_run(runs, q, k, v, output):
                queries, keys, values = map(_batched, inputs)
                scores = _product(queries, keys.mT, scale)
                if (seen := visible(scores.shape[1])) is not None:
                    scores.add_(torch.where(seen, 0, -torch.inf).to(scores.dtype))
                weights = dropped = torch.softmax(scores, -1, out=scores)
                if is_kept is not None:
                    dropped = is_kept[: scores.numel()].view(scores.shape).to(scores.dtype).mul_(weights)
                    is_kept = is_kept[scores.numel() :]
                target.copy_(_product(dropped, values, boost).view(target.shape))
                saved += [queries, keys, values, weights, dropped] if any(ctx.needs_input_grad) else []
        ctx.save_for_backward(*saved)
        ctx.runs, ctx.scale, ctx.boost = runs, scale, boost
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        results, saved = [gradients[0].new_empty(gradients[0].shape) for _ in "qkv"], ctx.saved_tensors
        scale = ctx.scale * ctx.boost
        with torch.autocast("cpu", enabled=False):
            for number, (of_output, *targets) in enumerate(_by_run(ctx.runs, gradients[0], *results)):
                queries, keys, values, weights, dropped = saved[5 * number : 5 * number + 5]
                of_output = _batched(of_output)
                of_weights = of_output @ values.mT
                if ctx.boost != 1:  # a weight that is zero was dropped, or counts for nothing anyway
                    torch.ops.aten.threshold_backward(of_weights, dropped, 0, grad_input=of_weights)
                of_scores = torch._softmax_backward_data(of_weights, weights, -1, weights.dtype)
                factors = (of_scores, keys, scale), (of_scores.mT, queries, scale), (dropped.mT, of_output, ctx.boost)
                for target, (left, right, factor) in zip(targets, factors, strict=True):
                    target.copy_(_product(left, right, factor).view(target.shape))
        return *results, None, None, None, None


def _by_run(runs: Runs, *tensors: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    """Views of shape [sequences, heads, length, head size]."""
    start = 0
    for count, length in runs:
        yield [t[start : start + count * length].unflatten(0, (count, length)).transpose(1, 2) for t in tensors]
        start += count * length


def _batched(run: torch.Tensor) -> torch.Tensor:
    count, heads, length, _ = run.shape
    dtype = torch.float32 if count * heads * length**2 < _FEWEST_SCORES_FOR_BF16 else run.dtype
    return run.new_empty(run.shape, dtype=dtype).copy_(run).flatten(0, 1)


def _product(left: torch.Tensor, right: torch.Tensor, factor: float) -> torch.Tensor:
    return left.new_empty(*left.shape[:2], right.shape[2]).baddbmm_(left, right, beta=0, alpha=factor)
