"""Attention over many short sequences on a CPU, with an explicit backward pass that saves copies and small calls.

PyTorch's own CPU kernel takes four times as long in bf16, and with dropout it falls back to fp32.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from pretrain.models.comparison import all_close, noise, output_and_gradients
from pretrain.models.optimized.dropout import keep_mask
from pretrain.models.optimized.dropout import self_test as dropout_works

# oneDNN compiles a bf16 matmul for each new shape. Below this many scores, that takes longer than the work in fp32.
_FEWEST_SCORES_FOR_BF16 = 40_000

Runs = Sequence[tuple[int, int]]


class CpuAttention(torch.autograd.Function):
    """Takes and returns [T, heads, head size]. `make_mask(length)` gives the attention mask, or None for no mask."""

    @staticmethod
    def forward(
        ctx: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        runs: Runs,
        scale: float,
        dropout: float,
        make_mask: Callable[[int], torch.Tensor | None],
    ) -> torch.Tensor:
        output, saved = v.new_empty(v.shape), []
        is_kept, gain = keep_mask(q.shape[1] * sum(count * length**2 for count, length in runs), dropout)
        with torch.autocast("cpu", enabled=False):
            for *inputs, target in _by_run(runs, q, k, v, output):
                queries, keys, values = map(_batched, inputs)
                scores = _matmul(queries, keys.mT, scale)
                if (mask := make_mask(scores.shape[1])) is not None:
                    scores.add_(torch.where(mask, 0, -torch.inf).to(scores.dtype))
                weights = dropped = torch.softmax(scores, -1, out=scores)
                if is_kept is not None:
                    dropped = is_kept[: scores.numel()].view(scores.shape).to(scores.dtype).mul_(weights)
                    is_kept = is_kept[scores.numel() :]
                target.copy_(_matmul(dropped, values, gain).view(target.shape))
                saved += [queries, keys, values, weights, dropped] if any(ctx.needs_input_grad) else []
        ctx.save_for_backward(*saved)
        ctx.runs, ctx.scale, ctx.gain = runs, scale, gain
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        results, saved = [gradients[0].new_empty(gradients[0].shape) for _ in "qkv"], ctx.saved_tensors
        scale = ctx.scale * ctx.gain
        with torch.autocast("cpu", enabled=False):
            for number, (grad_output, *targets) in enumerate(_by_run(ctx.runs, gradients[0], *results)):
                queries, keys, values, weights, dropped = saved[5 * number : 5 * number + 5]
                grad_output = _batched(grad_output)
                grad_weights = grad_output @ values.mT
                if ctx.gain != 1:  # a weight that is zero was dropped, or counts for nothing anyway
                    torch.ops.aten.threshold_backward(grad_weights, dropped, 0, grad_input=grad_weights)
                grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
                matmuls = [(grad_scores, keys, scale), (grad_scores.mT, queries, scale)]
                matmuls.append((dropped.mT, grad_output, ctx.gain))
                for target, (left, right, factor) in zip(targets, matmuls, strict=True):
                    target.copy_(_matmul(left, right, factor).view(target.shape))
        return *results, None, None, None, None


def self_test() -> bool:
    """Against PyTorch's attention, on one causal sequence. The dropout masks are those of `dropout`."""

    def ours(*inputs: torch.Tensor) -> torch.Tensor:
        return CpuAttention.apply(*inputs, [(1, 9)], 0.3, 0.0, lambda n: torch.ones(n, n, dtype=torch.bool).tril())

    def stock(*inputs: torch.Tensor) -> torch.Tensor:
        q, k, v = (tensor.transpose(0, 1) for tensor in inputs)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3).transpose(0, 1)

    found, expected = (output_and_gradients(function, noise(3, 9, 2, 8)) for function in (ours, stock))
    return dropout_works() and all_close(found, expected, 1e-4)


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


def _matmul(left: torch.Tensor, right: torch.Tensor, factor: float) -> torch.Tensor:
    return left.new_empty(*left.shape[:2], right.shape[2]).baddbmm_(left, right, beta=0, alpha=factor)
