"""Checks of what connects the ranks: their network interfaces, shared storage and all-reduce."""

import os
import time
import uuid
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from pretrain.distributed import Ranks
from pretrain.doctor.rank_checks import RankCheck
from pretrain.doctor.results import Outcome
from pretrain.errors import PretrainError
from pretrain.runs.mount_checks import check_output_mount
from pretrain.storage.remote import is_url
from pretrain.storage.remote_folder import RemoteFolder

ALL_REDUCE, SHARED_FOLDER = "all-reduce", "shared folder"

_MEBIBYTES = {"cpu": 16, "cuda": 512}
_ROUNDS = 5
_NETWORK_REMEDY = (
    "Open the firewall between the hosts, and name the interface in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME. "
    "NCCL_DEBUG=WARN makes NCCL print more."
)
_FOLDER_REMEDY = "Checkpoints of several hosts need a folder or a URL that all can write: name one with --output."


def network_checks(ranks: Ranks, output: str | None, shared: str | None) -> list[RankCheck]:
    """`shared` is the folder that the training checks need on all hosts."""
    checks = [RankCheck("network", partial(_interfaces, ranks), _NETWORK_REMEDY)]
    for name, folder in {"output": output, SHARED_FOLDER: shared}.items():
        if folder:
            check = _shared_url if is_url(folder) else _mount
            checks += [RankCheck(name, partial(check, folder, ranks), _FOLDER_REMEDY)]
    return [*checks, RankCheck(ALL_REDUCE, partial(_all_reduce, ranks), _NETWORK_REMEDY)]


def _interfaces(ranks: Ranks) -> Outcome:
    routes = dict(zip(ranks.hosts, ranks.gather(os.environ.get("GLOO_SOCKET_IFNAME", "?")), strict=True))
    return ", ".join(f"{host} over {name}" for host, name in routes.items()), ""


def _mount(folder: str, ranks: Ranks) -> Outcome:
    try:
        check_output_mount(Path(folder).expanduser(), ranks)
    except PretrainError as error:
        return error.problem, f"{error.remedy} {_FOLDER_REMEDY}"
    return "all ranks see one folder, and its locks", ""


def _shared_url(url: str, ranks: Ranks) -> Outcome:
    name = ranks.gather(f".doctor.{uuid.uuid4().hex}.partial")[0]
    with ranks.together():
        folder = RemoteFolder(url)
        if ranks.is_main:
            folder.write(name, b"here")
    with ranks.together():
        is_visible = folder.read(name) is not None
    if ranks.is_main:
        folder.remove([name])
    if not is_visible:
        return f"{folder.url} is not the folder that rank 0 sees", "Give every host the same endpoint."
    return "all ranks see one folder", ""


def _all_reduce(ranks: Ranks) -> Outcome:
    tensor = torch.empty(_MEBIBYTES[ranks.device.type] << 18, device=ranks.device)
    times, is_right = [], True
    for _ in range(_ROUNDS):
        tensor.fill_(ranks.rank + 1).sum().item()  # waits for the device
        ranks.sum([0])
        began = time.perf_counter()
        dist.all_reduce(tensor)
        tensor[0].item()
        times.append(time.perf_counter() - began)
        is_right &= bool((tensor == ranks.size * (ranks.size + 1) // 2).all())
    if not is_right:
        return "the sums are wrong", "A device or a link is faulty: leave that host out."
    if ranks.size == 1:
        return "one rank, so nothing is sent", ""
    # Bus bandwidth, as nccl-tests defines it: the bytes that cross each rank's link in a ring.
    bandwidth = 2 * (ranks.size - 1) / ranks.size * tensor.nbytes / min(times) / 1e9
    return f"{tensor.nbytes >> 20} MiB over {ranks.size} ranks, bus bandwidth {bandwidth:.2f} GB/s", ""
