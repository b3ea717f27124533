"""Dropout for the CPU, where PyTorch draws one number at a time on one core: an eighth of a small model's step."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

_LEVELS = 1 << 16


def dropout(tensor: torch.Tensor, rate: float) -> torch.Tensor:
    if tensor.device.type != "cpu" or torch.compiler.is_compiling():
        return functional.dropout(tensor, rate)
    is_kept, scale = kept_at_random(tensor.numel(), rate)
    return tensor if is_kept is None else _Drop.apply(tensor, is_kept.view(tensor.shape), scale)


def kept_at_random(count: int, rate: float) -> tuple[torch.Tensor | None, float]:
    """A byte for each value, or None if all are kept; and the factor for those kept.

    Each value costs 16 random bits, so the rate is rounded to a multiple of 1/65,536.
    """
    dropped = round(rate * _LEVELS)
    if dropped in (0, _LEVELS):
        return (torch.zeros(count, dtype=torch.uint8), 0.0) if dropped else (None, 1.0)
    # Seeded from PyTorch's generator, which activation checkpointing rewinds and each step sets.
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw((count + 3) // 4)
    is_kept = bits.view(np.uint16)[:count] >= dropped
    return torch.from_numpy(is_kept.view(np.uint8)), 1 / (1 - dropped / _LEVELS)


class _Drop(torch.autograd.Function):
    """Keeps a byte for each value. The scale stays out of the mask, where half precision would round it."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, is_kept: torch.Tensor, scale: float) -> torch.Tensor:
        ctx.save_for_backward(is_kept)
        ctx.scale = scale
        return _masked(tensor, is_kept, scale)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _masked(gradients[0], ctx.saved_tensors[0], ctx.scale), None, None


def _masked(tensor: torch.Tensor, is_kept: torch.Tensor, scale: float) -> torch.Tensor:
    mask = is_kept.to(tensor.dtype)
    return torch.addcmul(tensor.new_zeros(()), mask, tensor, value=scale, out=mask)


class Dropout(torch.nn.Dropout):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return dropout(input, self.p) if self.training and self.p else input


def replace_dropout(model: torch.nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is torch.nn.Dropout:
                setattr(parent, name, Dropout(child.p))
