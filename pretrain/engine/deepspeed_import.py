"""Importing DeepSpeed, which settles on a device as it loads and so must be told first."""

import logging
import os
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from pretrain.distributed.timeouts import COLLECTIVE_TIMEOUT


def load_deepspeed(device: torch.device) -> ModuleType:
    os.environ["DS_ACCELERATOR"] = device.type
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # This one module prints the memory in use, and collects garbage, whatever the log level.
    deepspeed.runtime.bf16_optimizer.see_memory_usage = lambda *_, **__: None
    # Else joining a group probes every optional kernel with a compiler, and on a CPU builds one.
    deepspeed.ops.__compatible_ops__ = {}
    # Any optimizer is allowed anyway, and this check would import torch.compile's whole backend.
    deepspeed.runtime.engine.is_zero_supported_optimizer = lambda _: True
    if device.type == "cpu":
        from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

        class AnyPrecision(CPU_Accelerator):
            def is_fp16_supported(self) -> bool:
                return True  # slowly, on most CPUs, but rightly

        deepspeed.accelerator.set_accelerator(AnyPrecision())
    deepspeed.init_distributed(verbose=False)
    _lengthen_timeouts(deepspeed.comm.comm.cdb)
    return deepspeed


def _lengthen_timeouts(backend: Any) -> None:
    """DeepSpeed makes all its groups here, some long after the start. Under NCCL each would give up in 10 minutes."""

    def new_group(ranks: Sequence[int]) -> Any:
        group = type(backend).new_group(backend, ranks)
        if group != dist.GroupMember.NON_GROUP_MEMBER:
            dist.distributed_c10d._set_pg_timeout(COLLECTIVE_TIMEOUT, group)
        return group

    backend.new_group = new_group
