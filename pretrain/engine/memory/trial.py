"""Trying a micro-batch on the real device. It comes before DeepSpeed has the model, so nothing communicates."""

import copy

import torch

from pretrain.engine.hardware import is_allocation_limited
from pretrain.engine.memory.estimates import is_out_of_memory
from pretrain.engine.memory.release import empty_device_cache
from pretrain.engine.settings import EngineSettings
from pretrain.models.attention.kernels import without_cudnn_attention
from pretrain.models.batch import PackedBatch
from pretrain.models.substitution import substituted
from pretrain.objectives.scoring import ModelWithLoss
from pretrain.objectives.step_loss import summed_outputs


def can_try(device: torch.device) -> bool:
    """Whether running out of memory raises an error. On a CPU without a limit, the kernel kills a process instead."""
    return device.type != "cpu" or is_allocation_limited()


def fits(
    model_with_loss: ModelWithLoss, batch: PackedBatch, settings: EngineSettings, device: torch.device, reserved: float
) -> bool:
    """Whether both passes run while `reserved` bytes are held. The model and the rng stay as they were."""
    try:
        with torch.random.fork_rng(devices=[device] * (device.type == "cuda")):
            _run_passes(model_with_loss, batch, settings, device, reserved)
        return True
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return False
    finally:
        empty_device_cache(device)


@without_cudnn_attention()
@torch.enable_grad()
def _run_passes(
    model_with_loss: ModelWithLoss, batch: PackedBatch, settings: EngineSettings, device: torch.device, reserved: float
) -> None:
    # All weights are views of one tensor, since under ZeRO-3 the device may have no room for the whole model.
    largest = max(parameter.numel() for parameter in model_with_loss.parameters())
    values = torch.empty(largest, dtype=settings.weight_dtype, device=device).normal_(std=0.02)
    _held = torch.empty(max(0, round(reserved) - values.nbytes), dtype=torch.uint8, device=device)
    with substituted(model_with_loss, lambda p: values[: p.numel()].view(p.shape), lambda b: b.to(device, copy=True)):
        model_with_loss.objective = copy.copy(model_with_loss.objective)  # which may cache what it sees
        with settings.autocasting(device):
            losses, _ = model_with_loss(batch.to(device), True, summed_outputs)
        losses.sum().backward()
