"""Layer norm on a GPU, with the dropout and the residual connection before it, in one pass over memory."""

from typing import Any

import torch
from torch.nn import functional

from pretrain.models.comparison import all_close, noise, output_and_gradients
from pretrain.models.optimized import cuda
from pretrain.models.optimized.classes import mix_in
from pretrain.models.optimized.dropout import draw
from pretrain.models.optimized.norm import replace_norms_of

_WIDEST = 8192  # a row has to fit into a program's registers
_VALUES_PER_PROGRAM = 2048  # at a time, in whole rows
_VALUES_PER_WARP = 512
_BACKWARD_PROGRAMS = 8 * 132  # eight for each multiprocessor of an H100; each keeps its own sum of the weight gradients


class LayerNorm(torch.nn.LayerNorm):
    def forward(
        self, input: torch.Tensor, residual: torch.Tensor | None = None, dropout: float = 0.0, with_sum: bool = False
    ) -> Any:
        """Of `dropout(input) + residual`, if there is a residual. On request that sum is returned too."""
        fits = input.shape[-1:] == self.normalized_shape and (residual is None or residual.shape == input.shape)
        if cuda.takes(input) and fits and input.shape[-1] <= _WIDEST:
            output, total = Norm.apply(input, residual, self.weight, self.bias, self.eps, draw(dropout))
        else:
            total = input if residual is None else functional.dropout(input, dropout) + residual
            output = super().forward(total)
        return (output, total) if with_sum else output


class _PreNormLayer(torch.nn.Module):
    """ModernBERT's."""

    def forward(self: Any, hidden_states: torch.Tensor, **arguments: Any) -> torch.Tensor:
        if self.mlp_norm._forward_pre_hooks:  # as in a thinned last layer, where they expect the stock arguments
            return super().forward(hidden_states, **arguments)
        normed = hidden_states
        if not isinstance(self.attn_norm, torch.nn.Identity):
            normed, hidden_states = self.attn_norm(hidden_states, with_sum=True)
        normed, hidden_states = self.mlp_norm(self.attn(normed, **arguments)[0], hidden_states, with_sum=True)
        return hidden_states + self.mlp(normed)


class Norm(torch.autograd.Function):
    """Gives the norm of `dropout(input) + residual`, and that sum. Without a residual there is no dropout.

    A pre-norm layer passes the sum on, so that its two gradients are added inside the kernel.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: torch.Tensor,
        residual: torch.Tensor | None,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        epsilon: float,
        dropout: tuple[float, int],
    ) -> tuple[torch.Tensor, torch.Tensor]:
        total = input = input.contiguous()
        if residual is not None:
            residual = residual.contiguous()
            total = torch.empty_like(input, dtype=torch.promote_types(input.dtype, residual.dtype))
        output = torch.empty_like(total, dtype=torch.float32 if torch.is_autocast_enabled("cuda") else None)
        count, shape = input.shape[:-1].numel(), _shape(input)
        statistics = input.new_empty(count, 2, dtype=torch.float32)
        cuda.run(
            "norm.forward",
            (cuda.blocks(count, shape["ROWS"]),),
            *(input, residual, weight, bias, total, statistics, output, count, float(epsilon)),
            *(*cuda.dropout_arguments(dropout), bool(dropout[0])),
            **shape,
        )
        ctx.save_for_backward(total, statistics, weight)
        ctx.dropout, ctx.input_dtype = dropout, input.dtype
        ctx.set_materialize_grads(False)
        return output, total

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        total, statistics, weight = ctx.saved_tensors
        of_output, of_total = (None if gradient is None else gradient.contiguous() for gradient in gradients)
        for_residual, shape = torch.empty_like(total), _shape(total)
        differs = ctx.dropout[0] or ctx.input_dtype != total.dtype
        for_input = torch.empty_like(total, dtype=ctx.input_dtype) if differs else None
        programs = min(_BACKWARD_PROGRAMS, cuda.blocks(len(statistics), shape["ROWS"]))
        by_program = statistics.new_empty(programs, 2, shape["SIZE"])
        cuda.run(
            "norm.backward",
            (programs,),
            *(total, statistics, weight, torch.zeros_like(total) if of_output is None else of_output, of_total),
            *(for_residual, for_input, by_program, len(statistics)),
            *(*cuda.dropout_arguments(ctx.dropout), bool(ctx.dropout[0])),
            **shape,
        )
        found = for_input if differs else for_residual, for_residual, *by_program.sum(0).to(weight.dtype), None, None
        return tuple(one if is_needed else None for one, is_needed in zip(found, ctx.needs_input_grad, strict=True))


def replace_norms(model: torch.nn.Module) -> bool:
    def is_pre_norm(layer: Any) -> bool:
        is_known = type(layer).__name__ == "ModernBertEncoderLayer" and type(layer.mlp_norm) is LayerNorm
        return is_known and type(layer.attn_norm) in (LayerNorm, torch.nn.Identity)

    applies = replace_norms_of(model, torch.nn.LayerNorm, LayerNorm)
    mix_in(model, _PreNormLayer, is_pre_norm)
    return applies


def self_test() -> bool:
    """The sum of ones and zeros shows which values a seed drops."""
    inputs, dropout = [t.cuda() for t in (*noise(2, 99, 80), *noise(2, 80, seed=2))], (0.25, 1)
    ones = torch.ones_like(inputs[0])
    mask = Norm.apply(ones, 0 * ones, *inputs[2:], 1e-5, dropout)[1]

    def stock(input: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        total = input * (mask != 0) / 0.75 + residual
        return torch.cat([functional.layer_norm(total, weight.shape, weight, bias), total])

    found = output_and_gradients(lambda *tensors: torch.cat(Norm.apply(*tensors, 1e-5, dropout)), inputs)
    return abs(mask.mean().item() - 1) < 0.03 and all_close(found, output_and_gradients(stock, inputs), 1e-4)


def _shape(input: torch.Tensor) -> dict[str, int]:
    columns = cuda.next_power_of_two(input.shape[-1])
    rows = max(1, _VALUES_PER_PROGRAM // columns)
    return {"SIZE": input.shape[-1], "ROWS": rows, "COLUMNS": columns, "num_warps": rows * columns // _VALUES_PER_WARP}
