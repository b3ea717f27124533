"""Attention that stays within each sequence of a packed row.

Kernels take and return [T, heads, head size].
"""

from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
import transformers
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from pretrain.models.batch import Boundaries
from pretrain.models.optimized import cpu
from pretrain.models.optimized.attention import CpuAttention, Options
from pretrain.models.optimized.cuda import attention as gpu_attention

IMPLEMENTATION = "pretrain_packed"
HEAD_SIZE_MULTIPLE = 8
"""What `flash` and `efficient` need. A teacher gets its student's kernel, whatever its own heads are."""

Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Boundaries, Options], torch.Tensor]


def triton(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, rows: Boundaries, options: Options) -> torch.Tensor:
    """Our own kernel for GPUs."""
    if gpu_attention.takes(q, rows) and q.shape == k.shape == v.shape:
        return gpu_attention.CudaAttention.apply(rows, options, None, q, k, v)
    return flash(q, k, v, rows, options)


def flash(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, rows: Boundaries, options: Options) -> torch.Tensor:
    """The operator beneath torch's `varlen_attn`, which itself has no dropout."""
    if rows.prefixes or q.shape[-1] % HEAD_SIZE_MULTIPLE:
        return sdpa(q, k, v, rows, options)
    window = {} if options.reach is None else {"window_size_left": options.reach, "window_size_right": options.reach}
    return torch.ops.aten._flash_attention_forward(
        *(q, k, v, rows.offsets, rows.offsets, rows.longest, rows.longest, options.dropout, options.causal, False),
        scale=options.scale,
        **window,
    )[0]


def efficient(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, rows: Boundaries, options: Options) -> torch.Tensor:
    """For fp32, and for GPUs older than Ampere."""
    if options.reach is not None or options.dropout or rows.prefixes or q.shape[-1] % HEAD_SIZE_MULTIPLE:
        # Its window is causal only. With boundaries, its two passes are not known to drop the same weights.
        return sdpa(q, k, v, rows, options)
    return torch.ops.aten._efficient_attention_forward(
        *(q[None], k[None], v[None], None, rows.offsets, rows.offsets, rows.longest, rows.longest),
        dropout_p=0.0,
        custom_mask_type=int(options.causal),
        compute_log_sumexp=q.requires_grad or k.requires_grad or v.requires_grad,
        scale=options.scale,
    )[0][0]


def sdpa(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, rows: Boundaries, options: Options) -> torch.Tensor:
    """The fused kernel on a CPU, and PyTorch's where no faster one applies."""
    if options.optimized and cpu.takes(q) and q.shape == k.shape == v.shape:  # some families' heads share their keys
        return CpuAttention.apply(rows, options, None, q, k, v)

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        return functional.scaled_dot_product_attention(q, k, v, mask, options.dropout, scale=options.scale)

    return _batched_by_length(attend, q, k, v, rows, options)


def plain(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, rows: Boundaries, options: Options) -> torch.Tensor:
    """Matmuls and a softmax: the reference for the other kernels."""

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        scores = (q * options.scale) @ k.transpose(-1, -2)
        if mask is not None:
            scores = scores.masked_fill(~mask, -torch.inf)
        return functional.dropout(scores.softmax(-1), options.dropout) @ v

    return _batched_by_length(attend, q, k, v, rows, options)


KERNELS: dict[str, Kernel] = {"triton": triton, "flash": flash, "efficient": efficient, "sdpa": sdpa, "plain": plain}


def without_cudnn_attention() -> Any:
    """A context manager and decorator. cuDNN builds a plan for each new shape, and every micro-batch has new shapes.

    This must span the backward pass too, in which activation checkpointing runs attention again.
    """
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def _batched_by_length(
    attend: Callable[..., torch.Tensor],
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    rows: Boundaries,
    options: Options,
) -> torch.Tensor:
    sizes = [count * length for count, length in rows.runs]
    outputs, prefixes = [], iter(rows.prefixes or ())
    for (count, length), *parts in zip(rows.runs, q.split(sizes), k.split(sizes), v.split(sizes), strict=True):
        batched = [part.unflatten(0, (count, length)).transpose(1, 2) for part in parts]
        mask = _attention_mask(length, options, q.device)
        if rows.prefixes:
            at = torch.arange(length, device=q.device)
            ends = torch.tensor(list(islice(prefixes, count))).to(q.device, non_blocking=True)
            allowed = (at < ends[:, None, None, None]) | (at <= at[:, None])
            mask = allowed if mask is None else allowed & mask
        outputs.append(attend(*batched, mask).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _attention_mask(length: int, options: Options, device: torch.device) -> torch.Tensor | None:
    reach = length if options.reach is None else options.reach
    if reach >= length - 1 and not options.causal:
        return None
    return torch.ones(length, length, dtype=torch.bool, device=device).triu(-reach).tril(0 if options.causal else reach)


@torch.compiler.disable
def packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    packed_boundaries: Boundaries,
    packed_kernel: Kernel,
    packed_optimized: bool,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    options = Options(
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        dropout=dropout,
        reach=packed_boundaries.reach(sliding_window),
        causal=getattr(module, "is_causal", False),
        optimized=packed_optimized,
    )
    # Under autocast, rotary positions leave queries and keys in fp32.
    q, k, v = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    return packed_kernel(q, k, v, packed_boundaries, options)[None], None


transformers.AttentionInterface.register(IMPLEMENTATION, packed_attention)
