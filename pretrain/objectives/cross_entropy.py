"""Cross-entropy over a vocabulary. PyTorch's allocates four fp32 tensors as large as the logits; this, none."""

from typing import Any

import torch
from torch.nn import functional

from pretrain.models.optimized import cpu
from pretrain.models.optimized.filler import IGNORED

# Logits that are turned into fp32 at a time. On a CPU they stay in its cache.
_CPU_BLOCK, _GPU_BLOCK = 1 << 19, 1 << 26


def summed_cross_entropy(logits: torch.Tensor, labels: torch.Tensor, fused: bool = True) -> torch.Tensor:
    if fused and len(labels) and logits.dim() == 2 and labels.shape == logits.shape[:1] and labels.dtype == torch.int64:
        if cpu.takes(logits):
            return _CpuCrossEntropy.apply(logits, labels)
        # In fp16, small probabilities would vanish before the loss scale reaches them.
        if logits.requires_grad and logits.dtype != torch.float16 and not logits.is_cpu:
            return _GpuCrossEntropy.apply(logits, labels)
    losses = [functional.cross_entropy(rows.float(), part, reduction="sum") for rows, part in _blocks(logits, labels)]
    return torch.stack(losses).sum()


def cross_entropies(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """That of each row, in fp32."""
    blocks = _blocks(logits, labels)
    return torch.cat([functional.cross_entropy(rows.float(), part, reduction="none") for rows, part in blocks])


def count_hits(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    if logits.is_cpu:
        # Here argmax takes ten times as long as amax, so it only runs on the rows whose label is at the top.
        columns = labels.clamp(0, logits.shape[1] - 1)  # under a custom loss, a label may be any number
        on_top = logits.amax(1) == logits.gather(1, columns[:, None])[:, 0]
        logits, labels = logits[on_top], labels[on_top]
    return (logits.argmax(1) == labels).sum()


class _CpuCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits, labels = logits.contiguous(), labels.contiguous()
        if (outside := (labels >= logits.shape[1]) | (labels < 0) & (labels != IGNORED)).any():
            raise IndexError(f"Target {labels[outside][0]} is out of bounds.")
        statistics = logits.new_empty(len(labels), 3, dtype=torch.float32)
        cpu.run("cross_entropy_forward", logits, *logits.shape, logits, labels, statistics)
        ctx.save_for_backward(logits, labels, statistics)
        return statistics[:, 0].sum()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        logits, labels, statistics = ctx.saved_tensors
        result = torch.empty_like(logits)
        cpu.run(
            "cross_entropy_backward", logits, *logits.shape, logits, labels, statistics, gradients[0].item(), result
        )
        return result, None


class _GpuCrossEntropy(torch.autograd.Function):
    """One softmax gives the loss and its gradient, in the logits' precision. The backward pass only scales that."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        ctx.gradient, ctx.is_counted = logits.new_empty(logits.shape), (labels != IGNORED)[:, None]
        columns, found = labels[:, None] * ctx.is_counted, []
        for block, targets, gradient in _blocks(logits, columns, ctx.gradient):
            logarithms = block.log_softmax(1, dtype=torch.float32)
            found.append(logarithms.gather(1, targets))
            gradient.copy_(logarithms.exp_())
        of_labels = torch.cat(found)
        ctx.gradient.scatter_(1, columns, (of_labels.exp() - 1).to(logits.dtype))
        return -(of_labels * ctx.is_counted).sum()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        gradient = ctx.gradient
        del ctx.gradient
        return gradient.mul_(gradients[0] * ctx.is_counted), None  # a factor with dimensions stays in fp32


def _blocks(logits: torch.Tensor, *others: torch.Tensor) -> "zip[tuple[torch.Tensor, ...]]":
    rows = max(8, (_CPU_BLOCK if logits.is_cpu else _GPU_BLOCK) // logits.shape[1])
    return zip(*(tensor.split(rows) for tensor in (logits, *others)), strict=True)
