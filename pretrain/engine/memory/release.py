"""Giving a run's memory back, so that the next run in this process finds the device as empty as it plans for."""

import ctypes
import gc
import platform
from typing import Any

import torch

from pretrain.engine.deepspeed_internals import torch_optimizer


def release_tensors(engine: Any) -> None:
    """Empty a destroyed DeepSpeed engine and its model.

    Dropping them is not enough: they lie in reference cycles, some through hooks that the collector cannot see, and
    a traceback holds them too.
    """
    for parameter in engine.module.parameters():
        parameter.grad = None
        parameter.data = parameter.new_empty(0)
        vars(parameter).clear()  # ZeRO hangs its slices here
    for buffer in engine.module.buffers():
        buffer.data = buffer.new_empty(0)
    for holder in (engine.optimizer, torch_optimizer(engine)):
        vars(holder).clear()


def empty_device_cache(device: torch.device) -> None:
    if device.type == "cuda":
        gc.collect()  # what a failed start or step left in cycles
        torch.cuda.empty_cache()
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
