"""The doctor's checks of one host, which its agent runs."""

import os
import shutil
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

import psutil
import torch

from pretrain.config.experiment import Experiment, as_list
from pretrain.config.parsing import experiment_from_text
from pretrain.data.file_patterns import find_files, named_sets
from pretrain.distributed.gpus import expects_gpu, require_cuda
from pretrain.engine.hardware import fastest_dtype
from pretrain.engine.settings import DTYPE_NAMES
from pretrain.errors import PretrainError, UserError
from pretrain.storage.remote import is_url
from pretrain.storage.remote_folder import RemoteFolder
from pretrain.storage.shipped import installation
from pretrain.storage.visibility import existing_parent


def inspect_host(experiment_text: str) -> dict[str, Any]:
    """The installed versions, and each check's finding and remedy. The remedy is empty if the check passed."""
    experiment = experiment_from_text(experiment_text)
    checks: dict[str, Callable[[Experiment], str]] = {"devices": _devices, "interfaces": _interfaces}
    checks |= {"data": _data} if experiment.data.train else {}
    checks |= {"output": _output} if experiment.output else {}
    findings = {}
    for name, check in checks.items():
        try:
            findings[name] = check(experiment), ""
        except PretrainError as error:
            findings[name] = error.problem, error.remedy
    gpus = 0 if experiment.device == "cpu" else torch.cuda.device_count()
    return {"installation": installation(), "gpus": gpus, "findings": findings}


def _devices(experiment: Experiment) -> str:
    if expects_gpu(experiment.device):
        require_cuda()
        card, precision = torch.cuda.get_device_properties(0), DTYPE_NAMES[fastest_dtype(torch.device("cuda"))]
        return f"{torch.cuda.device_count()} x {card.name}, {card.total_memory / 2**30:.0f} GiB, {precision}"
    return f"CPU, {os.cpu_count()} cores, {DTYPE_NAMES[fastest_dtype(torch.device('cpu'))]}"


def _interfaces(_: Experiment) -> str:
    up = [name for name, state in psutil.net_if_stats().items() if state.isup]
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        wanted = os.environ.get(variable) or "^"  # a leading ^ lists interfaces to avoid
        if wanted[0] != "^" and not any(name.startswith(tuple(wanted.lstrip("=").split(","))) for name in up):
            raise UserError(f"{variable} is {wanted}, but only {', '.join(up)} are up.", "Name one, or unset it.")
    return ", ".join(up)


def _data(experiment: Experiment) -> str:
    sizes = []
    for entry in chain(as_list(experiment.data.train), *named_sets(experiment.data.eval).values()):
        sizes += [file.size for file in find_files(entry, "data")]
    return f"{len(sizes):,} files, {sum(sizes):,} bytes"


def _output(experiment: Experiment) -> str:
    if is_url(experiment.output):
        return f"answers, with {len(RemoteFolder(str(experiment.output)).names()):,} files"
    parent = existing_parent(Path(str(experiment.output)).expanduser())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UserError(f"{parent} is not a writable folder.", "Choose another output, or fix its permissions.")
    return f"{parent} is writable, {shutil.disk_usage(parent).free / 2**30:,.0f} GiB free"
