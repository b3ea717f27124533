"""AdamW without bias correction, as in the first BERT."""

import torch

from pretrain.engine.optimizers.base import Group, MomentOptimizer


class BertAdam(MomentOptimizer):
    def update(self, weights: torch.Tensor, gradient: torch.Tensor, group: Group) -> None:
        mean, variance = self.moments(weights, gradient, group, corrected=False)
        weights.mul_(1 - group["lr"] * group["weight_decay"])
        weights.addcdiv_(mean, variance.sqrt_().add_(group["eps"]), value=-group["lr"])
