"""The machine's fastest precision and its memory."""

import resource
from pathlib import Path

import psutil
import torch

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def fastest_dtype(device: torch.device) -> torch.dtype:
    """DeepSpeed and PyTorch also accept bf16 where it is emulated, and many times slower."""
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if capability >= (8, 0) else torch.float16 if capability >= (7, 0) else torch.float32
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def host_memory() -> int:
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def is_allocation_limited() -> bool:
    """Whether `ulimit -v` or `-d` makes an allocation fail before the host's memory is gone."""
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return any(limit != resource.RLIM_INFINITY and limit < host_memory() for limit in limits)


def spare_host_memory(local_ranks: int) -> int:
    """What one of the host's ranks can still take."""
    unclaimed = host_memory() - local_ranks * psutil.Process().memory_info().rss
    return min(psutil.virtual_memory().available, unclaimed) // local_ranks


def memory_per_rank(device: torch.device, local_ranks: int) -> int:
    """The total, not what is free just now: a resumed run has to make the same choices."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return host_memory() // local_ranks
