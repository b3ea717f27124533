"""Optimized linear layers, which keep the parameters of `torch.nn.Linear` and their names."""

from typing import Any

import torch
from torch.nn import functional

from pretrain.models.comparison import all_close, noise, output_and_gradients

_TENSOR_CORE_MULTIPLE = 64


class BiasFusedLinear(torch.nn.Linear):
    """For bf16 on a CPU, where PyTorch first fills the output with the bias and then reads it back."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input.dtype
        if dtype != torch.bfloat16 or not input.is_cpu or not input.numel() or torch.compiler.is_compiling():
            return super().forward(input)
        return _OneDnnLinear.apply(*(tensor.bfloat16() for tensor in (input, self.weight, self.bias)))


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(input, weight)
        return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (input, weight), rows = ctx.saved_tensors, gradients[0].reshape(-1, gradients[0].shape[-1])
        for_input, for_weight, for_bias = ctx.needs_input_grad
        return (
            (rows @ weight).view(input.shape) if for_input else None,
            rows.T @ input.reshape(len(rows), -1) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


class PaddedLinear(torch.nn.Linear):
    """For a vocabulary of an odd size on a GPU, whose fast kernels need aligned rows. No parameter grows."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        extra = -self.out_features % _TENSOR_CORE_MULTIPLE
        weight = functional.pad(self.weight, (0, 0, 0, extra))
        bias = None if self.bias is None else functional.pad(self.bias, (0, extra))
        return functional.linear(input, weight, bias)[..., : self.out_features]


def replace_linears(model: Any, device: torch.device) -> bool:
    if device.type == "cuda":
        modules = [head for head in [model.get_output_embeddings()] if getattr(head, "out_features", 0) % 8]
    else:
        modules = [module for module in model.modules() if getattr(module, "bias", None) is not None]
        modules = modules if _has_bf16() else []
    modules = [module for module in modules if type(module) is torch.nn.Linear]
    for module in modules:
        module.__class__ = PaddedLinear if device.type == "cuda" else BiasFusedLinear
    return bool(modules)


def self_test() -> bool:
    """Checks `BiasFusedLinear`, which acts in bf16 only."""
    if not _has_bf16():
        return True
    layer = BiasFusedLinear(16, 37, device="meta")

    def ours(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, input.bfloat16())

    inputs = noise(9, 16), noise(37, 16, seed=2), noise(37, seed=3)
    return all_close(output_and_gradients(ours, inputs), output_and_gradients(functional.linear, inputs), 1e-2)


def _has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
