"""Giving a run's memory back, so that the next run in this process finds the device as empty as it plans for."""

import ctypes
import gc
import platform

import torch


def empty_device_cache(device: torch.device) -> None:
    if device.type == "cuda":
        gc.collect()  # what a failed start or step left in cycles
        torch.cuda.empty_cache()
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
