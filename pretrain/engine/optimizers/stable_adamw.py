"""StableAdamW (Wortsman et al., 2023): AdamW whose update is clipped for each tensor, as Adafactor's is."""

import torch

from pretrain.engine.optimizers.base import Group, MomentOptimizer


class StableAdamW(MomentOptimizer):
    def update(self, weights: torch.Tensor, gradient: torch.Tensor, group: Group) -> None:
        mean, variance = self.moments(weights, gradient, group)
        deviation = variance.sqrt_()
        (ratios,) = self.squared_norms(weights, gradient / deviation.clamp(min=group["eps"]))
        counts = torch.tensor([span.full_size for span in self.spans(weights)], dtype=ratios.dtype)
        counts = counts.to(ratios.device, non_blocking=True)
        update = mean.div_(deviation.add_(group["eps"])).add_(weights, alpha=group["weight_decay"])
        weights.sub_(self.scale_each(weights, update, (ratios / counts).clamp(min=1).rsqrt()), alpha=group["lr"])
