"""Cross-entropy over a vocabulary. PyTorch's allocates four fp32 tensors as large as the logits; this, none."""

from typing import Any

import torch
from torch.nn import functional

# Logits that are turned into fp32 at a time. On a CPU they stay in its cache.
_CPU_BLOCK, _GPU_BLOCK = 1 << 19, 1 << 26
_MIN_EXACT_PROBABILITY = 1e-30


def summed_cross_entropy(logits: torch.Tensor, labels: torch.Tensor, fused: bool = True) -> torch.Tensor:
    # In fp16, small probabilities would vanish before the loss scale reaches them.
    if fused and logits.requires_grad and logits.dtype != torch.float16 and len(labels):
        return _CrossEntropy.apply(logits, labels)
    return _block_by_block(logits, labels)


def count_hits(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    if logits.is_cpu:
        # Here argmax takes ten times as long as amax, so it only runs on the rows whose label is at the top.
        columns = labels.clamp(0, logits.shape[1] - 1)  # under a custom loss, a label may be any number
        on_top = logits.amax(1) == logits.gather(1, columns[:, None])[:, 0]
        logits, labels = logits[on_top], labels[on_top]
    return (logits.argmax(1) == labels).sum()


class _CrossEntropy(torch.autograd.Function):
    """The forward pass computes the gradient, in the logits' precision, and the backward pass only scales it."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        ctx.gradient = logits.new_empty(logits.shape)
        found = []
        for block, targets, gradient in _blocks(logits, labels[:, None], ctx.gradient):
            probabilities = block.softmax(1, dtype=torch.float32)
            found.append(probabilities.gather(1, targets))
            gradient.copy_(probabilities)
        of_labels = torch.cat(found)[:, 0]
        ctx.gradient[torch.arange(len(labels), device=labels.device), labels] = (of_labels - 1).to(logits.dtype)
        # On a GPU, checking the probabilities would force a synchronization.
        if not logits.is_cpu or of_labels.min() < _MIN_EXACT_PROBABILITY:
            return _block_by_block(logits, labels)
        return -of_labels.log().sum()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        gradient = ctx.gradient
        del ctx.gradient
        # Neither form lets the factor be rounded to half precision.
        return gradient.mul_(gradients[0].item() if gradient.is_cpu else gradients[0].view(1, 1)), None


def _block_by_block(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    losses = [
        functional.cross_entropy(rows.float(), targets, reduction="sum") for rows, targets in _blocks(logits, labels)
    ]
    return torch.stack(losses).sum()


def _blocks(logits: torch.Tensor, *others: torch.Tensor) -> "zip[tuple[torch.Tensor, ...]]":
    rows = max(8, (_CPU_BLOCK if logits.is_cpu else _GPU_BLOCK) // logits.shape[1])
    return zip(*(tensor.split(rows) for tensor in (logits, *others)), strict=True)
