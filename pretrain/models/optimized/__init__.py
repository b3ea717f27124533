"""Faster modules with the parameters, outputs and gradients of the stock modules that they replace.

To add one, write a module and a row of the table. `PackedModel` installs it, checks it, and can undo it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers

from pretrain.models.optimized import activation, attention, cpu, cuda, dropout, last_layer, linear, norm, rotary
from pretrain.models.optimized.cuda import activation as gpu_activation
from pretrain.models.optimized.cuda import norm as gpu_norm


@dataclass(frozen=True)
class Optimization:
    install: Callable[[transformers.PreTrainedModel], bool] = lambda _: True
    """Changes the model in place, if there is anything to change. Returns whether the optimization applies to it."""
    self_test: Callable[[], bool] = lambda: True
    """For code that the check of the whole model, in fp32 and in eval mode, does not reach."""
    device: str | None = None
    """The one type of device that it is for, if any."""
    needs_packing: bool = False
    needs_triton: bool = False

    def suits(self, device: torch.device, is_packed: bool, is_planned: bool) -> bool:
        """A planned GPU may not be there, and is assumed to have Triton."""
        has_device = self.device in (None, device.type) and (self.device != "cpu" or cpu.are_available())
        has_kernels = has_device and (not self.needs_triton or is_planned or cuda.are_available())
        return has_kernels and (is_packed or not self.needs_packing)


OPTIMIZATIONS = {
    "dropout": Optimization(dropout.replace_dropout, dropout.self_test, "cpu"),
    "norm": Optimization(norm.replace_norms, norm.self_test, "cpu"),
    "activation": Optimization(activation.replace_activations, device="cpu"),
    "linear": Optimization(linear.replace_linears, linear.self_test, "cpu"),
    "attention": Optimization(self_test=attention.self_test, device="cpu", needs_packing=True),
    "filler": Optimization(device="cpu", needs_packing=True),
    "gpu_norm": Optimization(gpu_norm.replace_norms, gpu_norm.self_test, "cuda", needs_triton=True),
    "gpu_activation": Optimization(
        gpu_activation.replace_activations, gpu_activation.self_test, "cuda", needs_triton=True
    ),
    "vocabulary": Optimization(linear.pad_vocabulary, device="cuda"),
    "rotary": Optimization(rotary.replace_rotation, needs_packing=True),
    "last_layer": Optimization(last_layer.thin_last_layer, needs_packing=True),
}
