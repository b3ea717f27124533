"""AdamW without bias correction, as in the original BERT."""

import torch

from pretrain.engine.optimizers.base import Group, MomentOptimizer


class BertAdam(MomentOptimizer):
    def update(self, weights: torch.Tensor, gradient: torch.Tensor, group: Group) -> None:
        self.adamw_update(weights, gradient, group, corrected=False)
