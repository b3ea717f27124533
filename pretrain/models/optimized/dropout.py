"""Dropout for the CPU, where PyTorch's RNG runs serially on one core and takes an eighth of a small model's step."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

from pretrain.models.comparison import all_close, output_and_gradients, output_gradient

_LEVELS = 1 << 16


def dropout(tensor: torch.Tensor, p: float) -> torch.Tensor:
    if tensor.device.type != "cpu" or torch.compiler.is_compiling():
        return functional.dropout(tensor, p)
    is_kept, scale = keep_mask(tensor.numel(), p)
    return tensor if is_kept is None else _Drop.apply(tensor, is_kept.view(tensor.shape), scale)


def keep_mask(count: int, p: float) -> tuple[torch.Tensor | None, float]:
    """Returns a byte for each value, or None if all are kept, and the factor that rescales the kept ones.

    Each value costs 16 random bits, so the probability `p` is rounded to a multiple of 1/65,536.
    """
    dropped = round(p * _LEVELS)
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


def replace_dropout(model: torch.nn.Module, device: torch.device) -> bool:
    modules = [module for module in model.modules() if type(module) is torch.nn.Dropout and device.type == "cpu"]
    for module in modules:
        module.__class__ = Dropout
    return bool(modules)


def self_test() -> bool:
    """Like the stock module, it must zero a fraction p of the values and rescale the others, in both passes."""
    found = output_and_gradients(Dropout(0.25), [torch.ones(_LEVELS)])
    mask = (found[0] != 0) / 0.75
    return abs(mask.mean().item() - 1) < 0.02 and all_close(found, [mask, mask * output_gradient(mask)], 1e-4)
