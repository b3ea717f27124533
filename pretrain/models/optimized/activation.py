"""GELU on a CPU, and ModernBERT's gated GELU, each in one pass over memory."""

from typing import Any

import torch
from transformers.activations import GELUActivation

from pretrain.models.optimized import cpu
from pretrain.models.optimized.classes import mix_in


class _FusedGelu(torch.nn.Module):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _Gelu.apply(input, False) if cpu.takes(input) else super().forward(input)


class _GatedFeedForward(torch.nn.Module):
    def forward(self: Any, hidden_states: torch.Tensor) -> torch.Tensor:
        both = self.Wi(hidden_states)
        if cpu.takes(both):
            return self.Wo(self.drop(_Gelu.apply(both, True)))
        input, gate = both.chunk(2, dim=-1)
        return self.Wo(self.drop(self.act(input) * gate))


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, is_gated: bool) -> torch.Tensor:
        input = input.contiguous()
        output = input.new_empty(*input.shape[:-1], input.shape[-1] >> is_gated)
        cpu.run("gelu_forward", input, *cpu.rows_and_size(output), is_gated, input, output)
        ctx.save_for_backward(input)
        ctx.is_gated = is_gated
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        (input,), gradient = ctx.saved_tensors, gradients[0].contiguous()
        result = torch.empty_like(input)
        cpu.run("gelu_backward", input, *cpu.rows_and_size(gradient), ctx.is_gated, input, gradient, result)
        return result, None


def has_gated_gelu(module: Any) -> bool:
    return type(module).__name__ == "ModernBertMLP" and type(module.act) is GELUActivation


def replace_activations(model: torch.nn.Module) -> bool:
    mix_in(model, _GatedFeedForward, has_gated_gelu)
    return mix_in(model, _FusedGelu, lambda module: type(module) is GELUActivation)
