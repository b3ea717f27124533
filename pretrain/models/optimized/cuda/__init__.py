"""Fused GPU kernels in Triton, which PyTorch's CUDA builds bring along. Each is compiled on first use, and cached.

Only `kernels/` imports Triton, so a plan can measure the memory of the rest on a machine without it.
"""

import importlib
import logging
from functools import cache
from typing import Any

import torch

from pretrain.errors import brief

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_OLDEST_GPU = (8, 0)  # that Triton supports

log = logging.getLogger(__name__)


def takes(tensor: torch.Tensor) -> bool:
    """Whether the kernels can run on this tensor. torch.compile gets the stock code, which it fuses by itself."""
    is_suitable = not torch.compiler.is_compiling() and tensor.is_cuda and tensor.dtype in DTYPES
    is_planned = is_suitable and tensor.is_meta and not torch.cuda.is_initialized()  # such a GPU may not be there
    return is_planned or (is_suitable and are_available())


@cache
def are_available() -> bool:
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < _OLDEST_GPU:
        return False
    try:
        values = torch.zeros(3, device="cuda")
        run("activation.gated_gelu_forward", (1,), values, values[2:], 1, SIZE=1, BLOCK=1)
    except RuntimeError as error:
        needs = "They need Triton, a C compiler and Python's headers"
        log.warning("The fused GPU kernels are not used, which is slower. %s: %s", needs, brief(error))
        return False
    return True


def run(name: str, grid: tuple[int, ...], like: Any, /, *arguments: object, **constants: object) -> None:
    """Launch a kernel of `kernels/`, whose first argument is the tensor `like`."""
    if like.is_meta or not all(grid):  # memory is measured on tensors without values
        return
    try:
        _kernel(name)[grid](like, *arguments, **constants)
    except Exception as error:  # Triton passes on whatever its compilers raise
        raise RuntimeError(f"{name}: {type(error).__name__}: {error}") from error


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def dropout_arguments(dropout: tuple[float, int]) -> tuple[int, int, float]:
    """The seed, the threshold for 31 random bits, and the factor of what is kept."""
    probability, seed = dropout
    return seed % 2**31, min(round(probability * 2**31), 2**31 - 1), 1 / (1 - probability) if probability < 1 else 0.0


@cache
def _kernel(name: str) -> Any:
    module, function = name.split(".")
    return getattr(importlib.import_module(f"{__name__}.kernels.{module}"), function)
