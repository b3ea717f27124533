"""Ranks, and the small collectives by which they agree. Gradients and weights travel through DeepSpeed."""

import functools
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from pretrain.errors import PretrainError, UserError

Value = TypeVar("Value")

# Tokenizing a corpus or writing to a slow disk may keep one rank busy for days.
_PATIENCE = timedelta(days=30)


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    local_size: int
    device: torch.device
    channel: dist.ProcessGroup | None = None
    """A group on the hosts' CPUs, so that agreeing never waits for a device. None for a lone rank."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, values: Sequence[float]) -> list[float]:
        if self.size == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(totals, group=self.channel)
        return totals.tolist()

    def sum_on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size == 1:
            return tensor
        total = tensor.to(self.device, copy=True)
        dist.all_reduce(total)
        return total.to(tensor.device)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.channel)
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wait for all ranks at the end of the block. If it failed on one, it fails on all, with that message.

        The block itself must not communicate, except in a nested `together` that every rank reaches.
        """
        failure = None
        try:
            yield
        except PretrainError as error:
            failure = error
        for reported in self.gather(failure):
            if reported:
                raise failure or reported

    def for_background(self) -> "Ranks":
        """The same ranks on a channel of their own, for use from another thread."""
        channel = _channel("background") if self.size > 1 else None
        return Ranks(self.rank, self.size, self.local_size, self.device, channel)


def join(device_setting: str) -> Ranks:
    """Join the launcher's job, or make a job of this one process."""
    launched = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    local_rank = int(os.environ.setdefault("LOCAL_RANK", "0"))
    local_size = int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1)
    device = _choose_device(device_setting, local_rank)
    if not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        if launched:
            dist.init_process_group(backend)
        else:
            if sys.platform == "linux":
                os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # a lone rank needs no network
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        if local_size > 1 and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // local_size))
    size = dist.get_world_size()
    return Ranks(dist.get_rank(), size, local_size, device, _channel("main") if size > 1 else None)


def leave() -> None:
    _channel.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


@functools.cache
def _channel(purpose: str) -> dist.ProcessGroup:
    return dist.new_group(backend="gloo", timeout=_PATIENCE, group_desc=purpose)


def _choose_device(setting: str, local_rank: int) -> torch.device:
    if setting == "cpu" or (setting == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if local_rank >= torch.cuda.device_count():
        raise UserError(
            f"device: local rank {local_rank} needs a GPU, but PyTorch sees {torch.cuda.device_count()} on this host.",
            "Check the driver, CUDA_VISIBLE_DEVICES and the number of ranks, or set device: cpu.",
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)
