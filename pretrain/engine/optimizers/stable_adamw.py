"""StableAdamW (Wortsman et al., 2023): a tensor's rate falls while its gradient outruns the second moment."""

import torch

from pretrain.engine.optimizers.base import Group, MomentOptimizer


class StableAdamW(MomentOptimizer):
    def update(self, weights: torch.Tensor, gradient: torch.Tensor, group: Group) -> None:
        mean, variance = self.moments(weights, gradient, group, corrected=True)
        deviation = variance.sqrt_()
        (surprise,) = self.squared_norms(weights, gradient / deviation.clamp(min=group["eps"]))
        counts = torch.tensor([piece.whole_count for piece in self.pieces(weights)], dtype=surprise.dtype)
        counts = counts.to(surprise.device, non_blocking=True)
        change = mean.div_(deviation.add_(group["eps"])).add_(weights, alpha=group["weight_decay"])
        weights.sub_(self.scale_each(weights, change, (surprise / counts).clamp(min=1).rsqrt()), alpha=group["lr"])
