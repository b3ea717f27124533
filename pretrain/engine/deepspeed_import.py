"""Importing DeepSpeed, which chooses its device as it loads and so must be told first."""

import os
from types import ModuleType

import torch

from pretrain.engine import deepspeed_internals


def load_deepspeed(device: torch.device) -> ModuleType:
    """Call this after `distributed.join`."""
    os.environ["DS_ACCELERATOR"] = device.type
    import deepspeed

    deepspeed_internals.start(deepspeed, device)
    return deepspeed
