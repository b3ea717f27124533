"""Selecting a rank's GPU. One that is there but does not work is an error, never a reason to train on the CPU."""

import logging
import os
from pathlib import Path

import torch

from pretrain.distributed.ranks import Ranks
from pretrain.errors import UserError, brief

_DEVICE_FILES = Path("/dev")
_REMEDY = "Install a CUDA build of torch that fits the driver and the GPU, or set device: cpu."

log = logging.getLogger(__name__)


def expects_gpu(device_setting: str) -> bool:
    if device_setting != "auto":
        return device_setting == "cuda"
    are_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    # A container has the files of its own GPUs only, so the numbers need not start at 0.
    return torch.cuda.is_available() or (not are_hidden and any(_DEVICE_FILES.glob("nvidia[0-9]*")))


def require_cuda() -> None:
    if not torch.cuda.is_available():
        build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
        raise UserError(f"device: PyTorch sees no GPU that it can use. torch {torch.__version__} {build}.", _REMEDY)


def take_gpu(local_rank: int, local_size: int) -> torch.device:
    require_cuda()
    count = torch.cuda.device_count()
    is_bound = count == 1 and (
        "SLURM_GPUS_PER_TASK" in os.environ or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")
    )
    if local_rank >= count and not is_bound:
        raise UserError(
            f"device: {local_size} ranks on a host need a GPU each, but PyTorch sees {count}.",
            "Check the driver, CUDA_VISIBLE_DEVICES and the number of ranks, or set device: cpu.",
        )
    device = torch.device("cuda", 0 if is_bound else local_rank)
    try:  # a GPU that is too old for the build is listed as available, and fails at its first kernel
        ones = torch.ones(8, 8, device=device)
        (ones @ ones).sum().item()
    except RuntimeError as error:
        raise UserError(f"device: {device} cannot run a kernel: {brief(error)}", _REMEDY) from error
    torch.cuda.set_device(device)
    return device


def warn_of_idle_gpus(ranks: Ranks) -> None:
    if ranks.device.type == "cuda" and ranks.local_size < (count := torch.cuda.device_count()):
        log.warning(
            "This run uses %d of the host's %d GPUs. `pretrain launch` starts a rank on each", ranks.local_size, count
        )
