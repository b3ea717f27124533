"""Muon (Jordan et al., 2024) for the hidden matrices, and AdamW for the rest."""

import math

import torch

from pretrain.engine.optimizers.base import Group, MomentOptimizer

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
# The size of a typical AdamW update (Liu et al., 2025), which lets both use one learning rate.
_UPDATE_RMS = 0.2


class Muon(MomentOptimizer):
    matmul_dtype = torch.float32
    """For the matmuls of the orthogonalisation, which works as well in bf16."""

    def update(self, weights: torch.Tensor, gradient: torch.Tensor, group: Group) -> None:
        if group["role"] != "hidden":
            return super().update(weights, gradient, group)
        weights.mul_(1 - group["lr"] * group["weight_decay"])
        state = self.state[weights]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weights)
        state["momentum_buffer"].lerp_(gradient, 1 - group["momentum"])
        direction = _orthogonalise(gradient.lerp(state["momentum_buffer"], group["momentum"]), self.matmul_dtype)
        weights.sub_(direction, alpha=group["lr"] * _UPDATE_RMS * math.sqrt(max(weights.shape)))


def _orthogonalise(matrix: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if is_tall else matrix
    x = (x / x.norm().clamp(min=1e-7)).to(dtype)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x
