"""Choosing an attention kernel, and checking it on the real device before any step relies on it."""

import logging
from dataclasses import replace

import torch

from pretrain.errors import UserError, brief
from pretrain.models.attention.kernels import KERNELS, Kernel, Options, plain, without_cudnn_attention
from pretrain.models.batch import Boundaries

_LENGTHS = (70, 33, 33, 2)
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 6e-2}

log = logging.getLogger(__name__)


def choose_kernel(setting: str, device: torch.device, dtype: torch.dtype, head_size: int) -> str:
    if setting != "auto":
        if fault := find_fault(KERNELS[setting], device, dtype, head_size):
            raise UserError(
                f"model.attention: {setting} does not work on {device.type} in {dtype}: {fault}",
                "Set model.attention: auto. flash needs CUDA, Ampere or newer, and bf16 or fp16; efficient needs CUDA.",
            )
        return setting
    for name in _candidates(device, dtype):
        if not (fault := find_fault(KERNELS[name], device, dtype, head_size)):
            return name
        log.warning("The %s attention kernel is passed over: %s", name, fault)
    return "plain"


def _candidates(device: torch.device, dtype: torch.dtype) -> list[str]:
    if device.type != "cuda":
        return ["sdpa"]
    has_flash = dtype != torch.float32 and torch.cuda.get_device_capability(device) >= (8, 0)
    return ["flash", "efficient", "sdpa"] if has_flash else ["efficient", "sdpa"]


@without_cudnn_attention()
def find_fault(kernel: Kernel, device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    """How the kernel's outputs or gradients differ from the plain one's, if they do."""
    offsets = torch.tensor([0, *_LENGTHS], device=device).cumsum(0).int()
    rows = Boundaries(_LENGTHS, offsets)
    inputs = torch.randn(4, sum(_LENGTHS), 2, head_size, generator=torch.Generator().manual_seed(0)).to(device, dtype)

    def run(function: Kernel, inputs: torch.Tensor, options: Options) -> list[torch.Tensor]:
        q, k, v = (tensor.clone().requires_grad_() for tensor in inputs[:3])
        output = function(q, k, v, rows, options)
        return [tensor.detach().float() for tensor in (output, *torch.autograd.grad(output, (q, k, v), inputs[3]))]

    def differ(found: torch.Tensor, expected: torch.Tensor) -> bool:
        return not (found - expected).norm() <= _TOLERANCE[dtype] * expected.norm()

    whole = Options(scale=head_size**-0.5)
    try:
        for options in (whole, replace(whole, reach=5)):
            if any(map(differ, run(kernel, inputs, options), run(plain, inputs.float(), options))):
                return "its results differ from plain attention."
        # The output is linear in the values, so <output, gradient> equals <values, their gradient> exactly when
        # both passes dropped the same weights.
        output, _, _, value_gradient = run(kernel, inputs, replace(whole, dropout=0.5))
        if not differ(output, run(kernel, inputs, whole)[0]):
            return "it ignores dropout."
        forward, backward = output * inputs[3], value_gradient * inputs[2]
        if not (forward.sum() - backward.sum()).abs() <= _TOLERANCE[dtype] * forward.norm():
            return "its dropout differs between the forward and the backward pass."
    except (RuntimeError, NotImplementedError) as error:
        return brief(error).partition(". ")[0] + "."
    return None
