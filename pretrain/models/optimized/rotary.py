"""ModernBERT's attention module, without the dozen fp32 copies that its rotary position embedding makes."""

from typing import Any

import torch
import transformers

from pretrain.models.optimized import cpu
from pretrain.models.optimized.attention import CpuAttention, Options
from pretrain.models.optimized.classes import mix_in
from pretrain.models.optimized.cuda import attention as gpu_attention

_ATTENTION_FUNCTIONS = transformers.AttentionInterface()


def replace_rotation(model: torch.nn.Module) -> bool:
    return mix_in(model, _PackedRotary, lambda module: type(module).__name__ == "ModernBertAttention")


class _PackedRotary(torch.nn.Module):
    def forward(self: Any, hidden_states: torch.Tensor, position_embeddings: Any = None, **arguments: Any) -> Any:
        if "packed_kernel" not in arguments or torch.compiler.is_compiling():  # a compiler fuses the stock code
            return super().forward(hidden_states, position_embeddings, **arguments)
        qkv = self.Wqkv(hidden_states).view(hidden_states.shape[1], 3, -1, self.head_dim)
        dropout = self.attention_dropout if self.training else 0.0
        rows = arguments["packed_boundaries"]
        if arguments["packed_optimized"] and (cpu.takes(qkv) if qkv.is_cpu else gpu_attention.takes(qkv, rows)):
            fused = CpuAttention if qkv.is_cpu else gpu_attention.CudaAttention
            rotation = tuple(table[0] for table in position_embeddings)
            options = Options(self.head_dim**-0.5, dropout, rows.reach(self.sliding_window), self.is_causal)
            return self.out_drop(self.Wo(fused.apply(rows, options, rotation, qkv).flatten(1)[None])), None
        cos, sin = (table.to(qkv.dtype).view(len(qkv), 1, self.head_dim) for table in position_embeddings)
        output, _ = _ATTENTION_FUNCTIONS[self.config._attn_implementation](
            self,
            *(part.transpose(0, 1)[None] for part in _Rotate.apply(qkv, cos, sin)),
            dropout=dropout,
            sliding_window=self.sliding_window,
            **arguments,
        )
        return self.out_drop(self.Wo(output.flatten(2))), None


class _Rotate(torch.autograd.Function):
    """From [T, 3, heads, head size] to rotated queries, rotated keys, and values."""

    @staticmethod
    def forward(ctx: Any, qkv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        q, k, v = qkv.unbind(1)
        return *(_rotate(part, cos, sin, 1, part.new_empty(part.shape)) for part in (q, k)), v.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (cos, sin), (q, k, v) = ctx.saved_tensors, gradients
        qkv = v.new_empty(len(v), 3, *v.shape[1:])
        _rotate(q, cos, sin, -1, qkv[:, 0])
        _rotate(k, cos, sin, -1, qkv[:, 1])
        qkv[:, 2] = v
        return qkv, None, None


def _rotate(pairs: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, sign: int, out: torch.Tensor) -> torch.Tensor:
    """Each value of a head's first half makes a pair with one of its second half."""
    first, second = torch.mul(pairs, cos, out=out).chunk(2, -1)
    (x, y), sin = pairs.chunk(2, -1), sin.chunk(2, -1)[0]
    first.addcmul_(y, sin, value=-sign)
    second.addcmul_(x, sin, value=sign)
    return out
