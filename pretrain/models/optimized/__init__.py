"""Faster modules with the parameters, outputs and gradients of the stock modules that they replace.

To add one, write a module and a row of the table. `PackedModel` installs it, checks it, and can undo it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers

from pretrain.models.optimized import attention, dropout, last_layer, linear, rotary


@dataclass(frozen=True)
class Optimization:
    install: Callable[[transformers.PreTrainedModel, torch.device], bool]
    """Changes the model in place. Returns whether the optimization applies to this model and device."""
    self_test: Callable[[], bool] = lambda: True
    """For code that the check of the whole model, in fp32 and in eval mode, does not reach."""
    needs_packing: bool = False


OPTIMIZATIONS = {
    "dropout": Optimization(dropout.replace_dropout, dropout.self_test),
    "linear": Optimization(linear.replace_linears, linear.self_test),
    # No module is replaced for this one: the attention kernels are told to use it.
    "attention": Optimization(lambda _, device: device.type == "cpu", attention.self_test, needs_packing=True),
    "rotary": Optimization(rotary.replace_rotation, needs_packing=True),
    "last_layer": Optimization(last_layer.thin_last_layer, needs_packing=True),
}
