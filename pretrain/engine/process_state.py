"""Leaving the calling process as it was, so that a notebook or a script can continue its own work after a run."""

import ctypes
import os
import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from torch.distributions import Distribution

from pretrain import distributed
from pretrain.distributed.gpus import expects_gpu
from pretrain.engine.deepspeed_internals import patches_undone
from pretrain.engine.hardware import is_allocation_limited

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
# Each option's variable, and its value otherwise. glibc raises the two thresholds up to these by itself, but it stops
# doing so at the first call of mallopt.
_MALLOC_DEFAULTS = {
    _M_TRIM_THRESHOLD: ("MALLOC_TRIM_THRESHOLD_", 64 * 2**20),
    _M_MMAP_THRESHOLD: ("MALLOC_MMAP_THRESHOLD_", 32 * 2**20),
    _M_MMAP_MAX: ("MALLOC_MMAP_MAX_", 65536),
}

_is_malloc_tuned = False


@contextmanager
def preserved_process(device: str | None = None) -> Iterator[None]:
    """Undo the block's changes to global state. It may nest, and goes outside `distributed.join`.

    A block that runs a model passes the experiment's `device`. On a CPU, malloc is then tuned for it.
    """
    with ExitStack() as undo:
        undo.callback(_set_environment, dict(os.environ))
        undo.enter_context(warnings.catch_warnings())
        undo.callback(setattr, sys, "excepthook", sys.excepthook)  # a new process group wraps it
        undo.callback(_set_num_threads, torch.get_num_threads())
        undo.callback(setattr, torch._dynamo.config, "recompile_limit", torch._dynamo.config.recompile_limit)
        undo.callback(Distribution.set_default_validate_args, Distribution._validate_args)  # torch.compile clears it
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_device, torch.cuda.current_device())
            undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        else:  # asking for its state would start CUDA
            undo.callback(torch.cuda.manual_seed_all, torch.initial_seed())
        undo.enter_context(patches_undone())
        if not dist.is_initialized():
            undo.callback(_leave_if_alone)
        if device and not expects_gpu(device) and not _is_malloc_tuned and platform.libc_ver()[0] == "glibc":
            undo.enter_context(_freed_memory_kept())
        yield


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def _set_num_threads(count: int) -> None:
    if count != torch.get_num_threads():  # setting it also stops MKL from adapting its own
        torch.set_num_threads(count)


def _leave_if_alone() -> None:
    """Several ranks stay joined: they would have to meet again, and after an error some may be gone."""
    if dist.is_initialized() and dist.get_world_size() == 1:
        distributed.leave()


@contextmanager
def _freed_memory_kept() -> Iterator[None]:
    """By default glibc returns each large tensor's pages to the kernel, and every step faults them in again."""
    global _is_malloc_tuned
    libc, _is_malloc_tuned = ctypes.CDLL(None), True
    if is_allocation_limited():  # the gaps in a heap count against the limit, and no trial can foresee them
        libc.mallopt(_M_MMAP_THRESHOLD, 2**20)
    else:
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        _is_malloc_tuned = False
        for option, (variable, default) in _MALLOC_DEFAULTS.items():
            value = os.environ.get(variable, "")
            libc.mallopt(option, int(value) if value.isdecimal() else default)
        libc.malloc_trim(0)
