"""A faster equal of ModernBERT's attention module, whose rotation of queries and keys makes a dozen fp32 copies."""

from functools import cache
from typing import Any

import torch

from pretrain.models.attention.kernels import packed_attention


def replace_rotation(model: torch.nn.Module) -> None:
    for module in model.modules():
        stock: type = type(module)
        if stock.__name__ == "ModernBertAttention":
            module.__class__ = _faster_class(stock)


@cache  # one class for all layers, so that they share compiled code
def _faster_class(stock: type) -> type:
    return type("PackedRotaryAttention", (_PackedRotary, stock), {})


class _PackedRotary(torch.nn.Module):
    def forward(self: Any, hidden_states: torch.Tensor, position_embeddings: Any = None, **arguments: Any) -> Any:
        if "packed_kernel" not in arguments or torch.compiler.is_compiling():  # a compiler fuses the stock code
            return super().forward(hidden_states, position_embeddings, **arguments)
        joined = self.Wqkv(hidden_states).view(hidden_states.shape[1], 3, -1, self.head_dim)
        cos, sin = (table.to(joined.dtype).view(len(joined), 1, self.head_dim) for table in position_embeddings)
        mixed, _ = packed_attention(
            self,
            *(part.transpose(0, 1)[None] for part in _Rotate.apply(joined, cos, sin)),
            dropout=self.attention_dropout if self.training else 0.0,
            sliding_window=self.sliding_window,
            **arguments,
        )
        return self.out_drop(self.Wo(mixed.flatten(2))), None


class _Rotate(torch.autograd.Function):
    """From [T, 3, heads, head size] to queries and keys, turned, and values."""

    @staticmethod
    def forward(ctx: Any, joined: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        q, k, v = joined.unbind(1)
        return *(_turn(part, cos, sin, 1, part.new_empty(part.shape)) for part in (q, k)), v.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (cos, sin), (q, k, v) = ctx.saved_tensors, gradients
        joined = v.new_empty(len(v), 3, *v.shape[1:])
        _turn(q, cos, sin, -1, joined[:, 0])
        _turn(k, cos, sin, -1, joined[:, 1])
        joined[:, 2] = v
        return joined, None, None


def _turn(pairs: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, way: int, out: torch.Tensor) -> torch.Tensor:
    """Each value of a head's first half makes a pair with one of its second half."""
    first, second = torch.mul(pairs, cos, out=out).chunk(2, -1)
    (x, y), sin = pairs.chunk(2, -1), sin.chunk(2, -1)[0]
    first.addcmul_(y, sin, value=-way)
    second.addcmul_(x, sin, value=way)
    return out
