"""Cross-entropy over a vocabulary. PyTorch's allocates four fp32 tensors as large as the logits; this, none."""

from typing import Any

import torch
from torch.nn import functional

from pretrain.errors import brief
from pretrain.models.comparison import TOLERANCES, all_close, noise, output_and_gradients
from pretrain.models.optimized import cpu, cuda
from pretrain.models.optimized.filler import IGNORED

# Logits that are turned into fp32 at a time. On a CPU they stay in its cache.
_CPU_BLOCK, _GPU_BLOCK = 1 << 19, 1 << 26
_KERNEL_BLOCK = 4096


def summed_cross_entropy(logits: torch.Tensor, labels: torch.Tensor, fused: bool = True) -> torch.Tensor:
    if fused and len(labels) and logits.dim() == 2 and labels.shape == logits.shape[:1] and labels.dtype == torch.int64:
        if cpu.takes(logits):
            return _CpuCrossEntropy.apply(logits, labels)
        if cuda.takes(logits):
            return _GpuCrossEntropy.apply(logits, labels)
    losses = [functional.cross_entropy(rows.float(), part, reduction="sum") for rows, part in _blocks(logits, labels)]
    return torch.stack(losses).sum()


def find_fused_fault(device: torch.device, dtype: torch.dtype) -> str | None:
    """How the fused cross-entropy differs from PyTorch's on this device, if it does."""
    size = _KERNEL_BLOCK + 58  # more than a block, in rows that are padded as a vocabulary's are
    inputs, labels = [4 * noise(3, size + 6).to(device, dtype)], torch.tensor([0, IGNORED, size - 1], device=device)

    def results(fused: bool) -> list[torch.Tensor]:
        return output_and_gradients(lambda logits: summed_cross_entropy(logits[:, :size], labels, fused), inputs)

    try:
        return (
            None if all_close(results(True), results(False), TOLERANCES[dtype]) else "its results differ from PyTorch's"
        )
    except RuntimeError as error:
        return brief(error)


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
    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        count, size = logits.shape
        if logits.stride(1) != 1 or logits.stride(0) < size:  # the rows of a padded vocabulary need no copy
            logits = logits.clone(memory_format=torch.contiguous_format)
        statistics, is_counted = logits.new_empty(count, 2, dtype=torch.float32), labels != IGNORED
        cuda.run("cross_entropy.log_sums", (count,), logits, statistics, size, logits.stride(0), _KERNEL_BLOCK)
        ctx.save_for_backward(logits, labels.contiguous(), statistics, is_counted)
        of_labels = logits.gather(1, (labels * is_counted)[:, None])[:, 0]  # which refuses a label that is no class
        return torch.where(is_counted, statistics[:, 0] - of_labels + statistics[:, 1], 0).sum()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        logits, labels, statistics, is_counted = ctx.saved_tensors
        (count, size), stride = logits.shape, logits.stride(0)
        result, grid = logits.new_empty(count, stride), (count, cuda.blocks(size, _KERNEL_BLOCK))
        tensors = logits, labels, statistics, gradients[0] * is_counted, result
        cuda.run("cross_entropy.backward", grid, *tensors, size, stride, _KERNEL_BLOCK)
        return result[:, :size], None


def _blocks(logits: torch.Tensor, *others: torch.Tensor) -> "zip[tuple[torch.Tensor, ...]]":
    rows = max(8, (_CPU_BLOCK if logits.is_cpu else _GPU_BLOCK) // logits.shape[1])
    return zip(*(tensor.split(rows) for tensor in (logits, *others)), strict=True)
