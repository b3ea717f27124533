"""Choosing an attention kernel, and checking it on the real device before any step relies on it."""

import logging
from typing import Any

import torch

from pretrain.errors import UserError, brief
from pretrain.models.attention.kernels import (
    HEAD_SIZE_MULTIPLE,
    KERNELS,
    Kernel,
    Options,
    plain,
    triton,
    without_cudnn_attention,
)
from pretrain.models.batch import Boundaries
from pretrain.models.comparison import TOLERANCES, all_close, noise, output_and_gradients, output_gradient
from pretrain.models.optimized import cuda
from pretrain.models.optimized.cuda.attention import HEAD_SIZES, CudaAttention, takes

_LENGTHS = (150, 33, 33, 2)  # the first is more than a GPU's tile

log = logging.getLogger(__name__)


def choose_kernel(
    setting: str, device: torch.device, dtype: torch.dtype, head_size: int, optimized: bool = True
) -> str:
    for name in _candidates(device, dtype, head_size, optimized) if setting == "auto" else [setting]:
        if not (fault := find_fault(KERNELS[name], device, dtype, head_size, optimized)):
            return name
        if setting != "auto":
            raise UserError(
                f"model.attention: {setting} does not work on {device.type} in {dtype}: {fault}",
                "Set model.attention: auto. efficient needs CUDA. "
                "triton and flash also need Ampere or newer, and bf16 or fp16.",
            )
        log.warning("The %s attention kernel is not used: %s", name, fault)
    return "plain"


def _candidates(device: torch.device, dtype: torch.dtype, head_size: int, optimized: bool) -> list[str]:
    if device.type != "cuda" or head_size % HEAD_SIZE_MULTIPLE:
        return ["sdpa"]
    has_flash = dtype != torch.float32 and torch.cuda.get_device_capability(device) >= (8, 0)
    has_triton = has_flash and optimized and head_size in HEAD_SIZES and cuda.are_available()
    return [*["triton"] * has_triton, *["flash"] * has_flash, "efficient", "sdpa"]


@without_cudnn_attention()
def find_fault(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, head_size: int, optimized: bool = True
) -> str | None:
    """How the kernel's outputs or gradients differ from those of plain attention, if they do."""
    rows = Boundaries(_LENGTHS, torch.tensor([0, *_LENGTHS], device=device).cumsum(0).int())
    inputs, tolerance = noise(3, sum(_LENGTHS), 2, head_size).to(device, dtype), TOLERANCES[dtype]

    def run(function: Kernel, inputs: torch.Tensor, **changes: Any) -> list[torch.Tensor]:
        options = Options(head_size**-0.5, optimized=optimized, **changes)
        return output_and_gradients(lambda q, k, v: function(q, k, v, rows, options), inputs)

    try:
        for reach in (None, 5):
            if not all_close(run(kernel, inputs, reach=reach), run(plain, inputs.float(), reach=reach), tolerance):
                return "its results differ from plain attention."
        output, _, _, value_gradient = run(kernel, inputs, dropout=0.5)
        if all_close([output], run(kernel, inputs)[:1], tolerance):
            return "it ignores dropout."
        # The output is linear in the values, so in each channel <output, its gradient> equals <values, their gradient>
        # exactly when both passes dropped the same weights.
        forward, backward = output * output_gradient(inputs[0]), value_gradient * inputs[2]
        if not (forward.sum(0) - backward.sum(0)).norm() <= tolerance * forward.norm():
            return "its dropout differs between the forward and the backward pass."
        fuses_rotation = kernel is triton and takes(inputs, rows)
        if fuses_rotation and not all(_rotates_rightly(inputs, rows, reach, tolerance) for reach in (None, 5)):
            return "its rotary embedding differs from the plain one."
    except RuntimeError as error:
        return brief(error).partition(". ")[0] + "."
    return None


def _rotates_rightly(inputs: torch.Tensor, rows: Boundaries, reach: int | None, tolerance: float) -> bool:
    """The model's own check runs on the CPU, and so does not reach this part of Triton's kernel."""
    qkv, options = inputs.transpose(0, 1), Options(inputs.shape[-1] ** -0.5, reach=reach)
    angles = noise(len(qkv), qkv.shape[-1] // 2).repeat(1, 2).to(qkv.device)
    cos, sin = angles.cos().to(qkv.dtype), angles.sin().to(qkv.dtype)

    def expected(qkv: torch.Tensor) -> torch.Tensor:
        first, second = qkv.chunk(2, -1)
        rotated = qkv * cos[:, None, None] + torch.cat([-second, first], -1) * sin[:, None, None]
        return plain(rotated[:, 0], rotated[:, 1], qkv[:, 2], rows, options)

    found = output_and_gradients(lambda qkv: CudaAttention.apply(rows, options, (cos, sin), qkv), [qkv])
    return all_close(found, output_and_gradients(expected, [qkv.float()]), tolerance)
