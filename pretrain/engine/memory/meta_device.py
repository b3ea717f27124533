"""Making the `meta` device, whose tensors have shapes but no values, run a step as a GPU or a CPU would."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

META = torch.device("meta")

_aten = torch.ops.aten
_AUTOCAST_TO_HALF = frozenset(
    "linear matmul __matmul__ mm bmm addmm baddbmm einsum conv1d scaled_dot_product_attention".split()
)
_CUDA_AUTOCAST_TO_FP32 = frozenset("layer_norm group_norm softmax log_softmax pow __pow__ exp log rsqrt".split())


class LikeDevice(TorchFunctionMode):
    """PyTorch chooses autocast, dropout and attention by the device, and for `meta` it chooses nothing fused."""

    def __init__(self, kind: str, autocast: torch.dtype | None) -> None:
        super().__init__()
        self._is_cpu, self._autocast = kind == "cpu", autocast

    def __torch_function__(
        self, function: Callable, types: Any, args: Sequence = (), kwargs: Mapping | None = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if function is torch.Tensor.backward:
            with self:  # for the layers that activation checkpointing runs again. An edge does not lead back here.
                return torch.autograd.backward([get_gradient_edge(args[0])], [torch.ones_like(args[0])])
        if self._is_cpu and function == torch.Tensor.is_cpu.__get__:  # type: ignore[attr-defined]
            return True
        if not self._is_cpu and function == torch.Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            return args[0].is_meta
        if self._autocast and name in _AUTOCAST_TO_HALF:
            args, kwargs = _cast((args, kwargs), self._autocast)
        elif self._autocast and not self._is_cpu and name in _CUDA_AUTOCAST_TO_FP32:
            args, kwargs = _cast((args, kwargs), torch.float32)
        if function is functional.dropout:
            return _dropout(*args, **kwargs)
        if function is functional.scaled_dot_product_attention:
            return self._attention(*args, **kwargs)
        return function(*args, **kwargs)

    def _attention(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        **_: Any,
    ) -> torch.Tensor:
        """Keeps what the device's kernel keeps. Scales and causality change no size."""
        heads = query.shape[1]
        key, value = (t if t.shape[1] == heads else t.repeat(1, heads // t.shape[1], 1, 1) for t in (key, value))
        if self._is_cpu and dropout_p:  # PyTorch's fallback
            weights = (query.float() @ key.float().mT).softmax(-1)
            return (_dropout(weights, dropout_p) @ value.float()).to(query.dtype)
        bias = None if attn_mask is None else attn_mask.to(query.dtype).expand(*query.shape[:3], key.shape[2])
        return _aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, dropout_p)[0]


class WithoutValues(TorchDispatchMode):
    """Lets code run that reads values: a number that reaches the host is 0, and a mask selects everything."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence = (), kwargs: Mapping | None = None) -> Any:
        kwargs = kwargs or {}
        devices = {tensor.is_meta for tensor in tensors_in((args, kwargs))}
        if True not in devices:
            return operator(*args, **kwargs)
        if operator is _aten._local_scalar_dense.default:
            return torch.zeros((), dtype=args[0].dtype).item()
        if operator is _aten._to_copy.default and kwargs.get("device", META) != META:
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        if operator is _aten.masked_select.default:
            return args[0].new_empty(args[0].numel())
        if operator is _aten._efficient_attention_backward.default:  # PyTorch's rule for it lacks an argument
            return *map(torch.empty_like, args[1:4]), None
        if False in devices:  # on a CPU, an objective may bring tensors of its own
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(META), (args, kwargs))
        if operator in (_aten.nonzero.default, _aten.index.Tensor):
            from torch.fx.experimental import _config

            with _config.patch(meta_nonzero_assume_all_nonzero=True):  # type: ignore[attr-defined]
                return operator(*args, **kwargs)
        return operator(*args, **kwargs)


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(torch.Tensor, lambda t: t.to(dtype) if t.is_meta and t.is_floating_point() else t, values)


def _dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
    return torch.native_dropout(input, p, True)[0] if training and p else input
