"""Layer norm on a CPU. In BERT's layers it is fused with the dropout and the residual connection before it."""

import re
from typing import Any

import torch
from torch.nn import functional

from pretrain.models import cpu_gradients
from pretrain.models.comparison import all_close, noise, output_and_gradients
from pretrain.models.optimized import cpu
from pretrain.models.optimized.classes import mix_in
from pretrain.models.optimized.dropout import Dropout, draw

_OUTPUT_MODULES = re.compile("(Bert|Roberta|XLMRoberta|Camembert|Electra|DebertaV2)(Self)?Output")


class LayerNorm(cpu_gradients.LayerNorm):
    def forward(self, input: torch.Tensor, residual: torch.Tensor | None = None, dropout: float = 0.0) -> torch.Tensor:
        """Of `dropout(input) + residual`, if there is a residual."""
        if residual is None:
            if cpu.takes(input) and input.shape[-1:] == self.normalized_shape:
                return _Norm.apply(input, None, self.weight, self.bias, self.eps, draw(0))
        elif cpu.takes(residual) and input.shape == residual.shape and input.shape[-1:] == self.normalized_shape:
            input = input.to(residual.dtype)  # under autocast, the residual stream is in fp32
            return _Norm.apply(input, residual, self.weight, self.bias, self.eps, draw(dropout))
        return super().forward(input if residual is None else functional.dropout(input, dropout) + residual)


class _FusedOutput(torch.nn.Module):
    def forward(self: Any, hidden_states: torch.Tensor, input_tensor: torch.Tensor) -> torch.Tensor:
        return self.LayerNorm(self.dense(hidden_states), input_tensor, self.dropout.p * self.dropout.training)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: torch.Tensor,
        residual: torch.Tensor | None,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        epsilon: float,
        dropout: tuple[float, int],
    ) -> torch.Tensor:
        input, (rows, size) = input.contiguous(), cpu.rows_and_size(input)
        output, statistics = torch.empty_like(input), input.new_empty(rows, 2, dtype=torch.float32)
        total, added = (input, None) if residual is None else (torch.empty_like(input), residual.contiguous())
        inputs = input, added, weight.float(), None if bias is None else bias.float()
        cpu.run("norm_forward", input, rows, size, *dropout, float(epsilon), *inputs, total, statistics, output)
        ctx.save_for_backward(total, statistics, weight)
        ctx.dropout = dropout
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        total, statistics, weight = ctx.saved_tensors
        rows, size = cpu.rows_and_size(total)
        for_total, for_dropped = torch.empty_like(total), torch.empty_like(total) if ctx.dropout[0] else None
        by_thread = statistics.new_zeros(torch.get_num_threads(), 2, size)
        inputs = total, statistics, weight.float(), gradients[0].contiguous()
        cpu.run("norm_backward", total, rows, size, *ctx.dropout, *inputs, for_total, for_dropped, by_thread)
        found = for_total if for_dropped is None else for_dropped, for_total, *by_thread.sum(0).to(weight.dtype)
        return (
            *(one if is_needed else None for one, is_needed in zip(found, ctx.needs_input_grad, strict=False)),
            None,
            None,
        )


def replace_norms(model: torch.nn.Module) -> bool:
    return replace_norms_of(model, cpu_gradients.LayerNorm, LayerNorm)


def replace_norms_of(model: torch.nn.Module, stock: type[torch.nn.LayerNorm], ours: type) -> bool:
    """`ours` also takes a residual and a dropout probability."""
    norms = [module for module in model.modules() if type(module) is stock]
    norms = [norm for norm in norms if norm.weight is not None and len(norm.normalized_shape) == 1]
    for norm in norms:
        norm.__class__ = ours

    def ends_with_norm(module: Any) -> bool:
        is_known = _OUTPUT_MODULES.fullmatch(type(module).__name__)
        return bool(is_known) and type(module.LayerNorm) is ours and isinstance(module.dropout, torch.nn.Dropout)

    mix_in(model, _FusedOutput, ends_with_norm)
    return bool(norms)


def self_test() -> bool:
    """With dropout, which draws the masks of the `Dropout` module."""

    def ours(input: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        torch.default_generator.manual_seed(0)
        return _Norm.apply(input, residual, weight, bias, 1e-5, draw(0.25))

    def stock(input: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        torch.default_generator.manual_seed(0)
        return functional.layer_norm(Dropout(0.25)(input) + residual, weight.shape, weight, bias)

    inputs = *noise(2, 9, 37), *noise(2, 37, seed=2)
    return all_close(output_and_gradients(ours, inputs), output_and_gradients(stock, inputs), 1e-4)
