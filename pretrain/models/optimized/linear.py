"""Faster equals of `torch.nn.Linear`. They keep its parameters and their names."""

from typing import Any

import torch
from torch.nn import functional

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


def replace_linears(model: Any, device: torch.device) -> None:
    if device.type == "cuda":
        head = model.get_output_embeddings()
        if type(head) is torch.nn.Linear and head.out_features % 8:
            head.__class__ = PaddedLinear
    elif torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        for module in model.modules():
            if type(module) is torch.nn.Linear and module.bias is not None:
                module.__class__ = BiasFusedLinear
