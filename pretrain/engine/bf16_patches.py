"""DeepSpeed's bf16 optimizer goes over the gradients more often than it must. These leave the same values."""

from typing import Any

import torch


def trim_bf16_step(optimizer: Any, num_ranks: int) -> None:
    add_gradient, clear_gradients = optimizer._update_hp_grad, optimizer.clear_hp_grads

    def copy_first_gradient(parameter: torch.Tensor, group: int, index: int, clear_lp_grads: bool) -> None:
        if parameter.grad is None or optimizer.fp32_groups_has_gradients[group][index]:
            add_gradient(parameter, group, index, clear_lp_grads)
        else:
            optimizer.fp32_groups_gradients[group][index].copy_(parameter.grad.reshape(-1))
            optimizer.fp32_groups_has_gradients[group][index] = True

    def clear_unless_clean() -> None:
        if any(map(any, optimizer.fp32_groups_has_gradients)):
            clear_gradients()

    def copy_weights_without_gathering() -> None:
        for parts, master in zip(optimizer.bf16_partitioned_groups, optimizer.fp32_groups_flat_partition, strict=True):
            parts[0].data.copy_(master.data)

    optimizer._update_hp_grad, optimizer.clear_hp_grads = copy_first_gradient, clear_unless_clean
    if num_ranks == 1:
        optimizer.update_lp_params = copy_weights_without_gathering
