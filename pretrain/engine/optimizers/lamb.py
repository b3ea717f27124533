"""LAMB (You et al., 2019): Adam's update, scaled for each matrix to the norm of its weights."""

import torch

from pretrain.engine.optimizers.base import Group, MomentOptimizer


class Lamb(MomentOptimizer):
    """With `trust_limits` it is DeepSpeed's variant, which clamps the ratio and applies it to biases and norms too."""

    def update(self, weights: torch.Tensor, gradient: torch.Tensor, group: Group) -> None:
        mean, variance = self.moments(weights, gradient, group)
        update = mean.div_(variance.sqrt_().add_(group["eps"])).add_(weights, alpha=group["weight_decay"])
        if group["role"] != "vectors" or group["trust_limits"]:
            weight_norms, update_norms = self.squared_norms(weights, weights, update).sqrt()
            ratios = weight_norms / update_norms
            ratios = ratios.clamp(*group["trust_limits"]) if group["trust_limits"] else ratios
            self.scale_each(weights, update, ratios.where((weight_norms > 0) & (update_norms > 0), 1.0))
        weights.sub_(update, alpha=group["lr"])
