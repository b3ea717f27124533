"""ModernBERT's gated GELU on a GPU, in one pass over memory."""

from typing import Any

import torch
from torch.nn import functional

from pretrain.models.comparison import all_close, noise, output_and_gradients
from pretrain.models.optimized import cuda
from pretrain.models.optimized.activation import has_gated_gelu
from pretrain.models.optimized.classes import mix_in

_BLOCK = 1024


class _GatedFeedForward(torch.nn.Module):
    def forward(self: Any, hidden_states: torch.Tensor) -> torch.Tensor:
        both = self.Wi(hidden_states)
        return self.Wo(self.drop(GatedGelu.apply(both) if cuda.takes(both) else _stock(both)))


def _stock(both: torch.Tensor) -> torch.Tensor:
    input, gate = both.chunk(2, dim=-1)
    return functional.gelu(input) * gate


class GatedGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: torch.Tensor) -> torch.Tensor:
        both = both.contiguous()
        output = both.new_empty(*both.shape[:-1], both.shape[-1] // 2)
        _run("forward", both, output)
        ctx.save_for_backward(both)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> torch.Tensor:
        (both,) = ctx.saved_tensors
        result = torch.empty_like(both)
        _run("backward", both, gradients[0].contiguous(), result)
        return result


def replace_activations(model: torch.nn.Module) -> bool:
    return mix_in(model, _GatedFeedForward, has_gated_gelu)


def self_test() -> bool:
    inputs = [noise(37, 96).cuda()]
    return all_close(output_and_gradients(GatedGelu.apply, inputs), output_and_gradients(_stock, inputs), 1e-4)


def _run(direction: str, both: torch.Tensor, *tensors: torch.Tensor) -> None:
    count, size = both.shape[:-1].numel(), both.shape[-1] // 2
    cuda.run(
        f"activation.gated_gelu_{direction}", (cuda.blocks(count * size, _BLOCK),), both, *tensors, count, size, _BLOCK
    )
