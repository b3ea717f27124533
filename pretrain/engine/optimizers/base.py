"""An unfused AdamW, the base of the optimizers that need its moments, or sums over each whole parameter."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from pretrain.engine.state import FlatPartition, ParameterSpan

Group = dict[str, Any]


class MomentOptimizer(torch.optim.Optimizer):
    """ZeRO gives an optimizer flat partitions. After `locate`, this one can still sum over each parameter."""

    def __init__(self, groups: Iterable[Group], bias_correction: bool = True, **defaults: Any) -> None:
        super().__init__(groups, defaults)
        self._bias_correction = bias_correction
        self._spans: dict[torch.Tensor, list[ParameterSpan]] = {}
        self._all_reduce: Callable[[torch.Tensor], torch.Tensor] = lambda sums: sums

    def locate(self, partitions: Sequence[FlatPartition], all_reduce: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._spans = {partition.tensor: partition.spans for partition in partitions}
        self._all_reduce = all_reduce

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weights in group["params"]:
                if weights.grad is not None:
                    self.update(weights, weights.grad, group)

    def update(self, weights: torch.Tensor, gradient: torch.Tensor, group: Group) -> None:
        mean, variance = self.moments(weights, gradient, group)
        weights.mul_(1 - group["lr"] * group["weight_decay"])
        weights.addcdiv_(mean, variance.sqrt_().add_(group["eps"]), value=-group["lr"])

    def moments(self, weights: torch.Tensor, gradient: torch.Tensor, group: Group) -> tuple[torch.Tensor, torch.Tensor]:
        """Update both moments, and return copies, with bias correction unless it is off."""
        state, (beta1, beta2) = self.state[weights], group["betas"]
        if not state:
            state |= {"step": torch.tensor(0.0), "exp_avg": torch.zeros_like(weights)}
            state["exp_avg_sq"] = torch.zeros_like(weights)
        state["step"] += 1
        state["exp_avg"].lerp_(gradient, 1 - beta1)
        state["exp_avg_sq"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        first, second = (1 - beta ** state["step"].item() if self._bias_correction else 1.0 for beta in (beta1, beta2))
        return state["exp_avg"] / first, state["exp_avg_sq"] / second

    def spans(self, weights: torch.Tensor) -> list[ParameterSpan]:
        return self._spans.get(weights) or [ParameterSpan("", tuple(weights.shape), 0, 0, weights.numel())]

    def squared_norms(self, weights: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
        """[tensors, parameters], each over the whole parameter. The tensors are laid out like `weights`."""
        sums = [torch.stack([span.of(t).square().sum() for span in self.spans(weights)]) for t in tensors]
        return self._all_reduce(torch.stack(sums))

    def scale_each(self, weights: torch.Tensor, tensor: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        for span, factor in zip(self.spans(weights), factors, strict=True):
            span.of(tensor).mul_(factor)
        return tensor
