"""What the writers share."""

import ctypes
import math
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from pretrain.conversion.source import Stored, checksum, some
from pretrain.errors import RunFailed, UserError


@dataclass(frozen=True, kw_only=True)
class Output:
    dtype: torch.dtype = torch.float32
    shard_bytes: int = 5_000_000_000


def gather(tensors: Mapping[str, Stored], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """The largest first, so that its passing copies come while little else is in memory."""
    largest_first = sorted(tensors, key=lambda name: -math.prod(tensors[name].shape))
    values = {name: _cast(tensors[name], dtype) for name in largest_first}
    return {name: values[name] for name in tensors}


def return_freed_memory() -> None:
    """glibc would keep the written weights' pages, beside the ones that loading them again maps."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _cast(stored: Stored, dtype: torch.dtype) -> torch.Tensor:
    tensor = stored.read()
    if not tensor.is_floating_point() and stored.name.endswith(".weight"):
        raise UserError(f"{stored.name} holds {tensor.dtype}: it is quantized.", "Convert the model it was made from.")
    if not tensor.is_floating_point() or not tensor.numel():
        return tensor.contiguous()
    extremes = torch.stack(tensor.aminmax())
    if not extremes.isfinite().all():
        raise UserError(f"{stored.name} holds values that are not finite.", "Use an earlier checkpoint.")
    if not extremes.to(dtype).isfinite().all():
        raise UserError(f"{stored.name} holds values too large for {dtype}.", "Choose another --dtype.")
    return tensor.to(dtype).contiguous()


def checksums(tensors: Mapping[str, torch.Tensor], dtype: torch.dtype) -> dict[str, int]:
    """So that what was written need not stay in memory while it is loaded again."""
    return {name: checksum(t.to(dtype) if t.is_floating_point() else t) for name, t in tensors.items()}


def require_same(written: Mapping[str, object], reloaded: Mapping[str, object]) -> None:
    if differing := [name for name in {**written, **reloaded} if written.get(name) != reloaded.get(name)]:
        raise RunFailed(f"What was written loads differently: {some(differing)}.", "Nothing was kept. Check the disk.")


def save_and_reload(tensors: Mapping[str, Stored], aliases: Mapping[str, str], file: Path, dtype: torch.dtype) -> None:
    """A file of `torch.save`, in which tied names share their values."""
    state = gather(tensors, dtype)
    state |= {alias: state[name] for alias, name in aliases.items()}
    written = checksums(state, dtype)
    try:
        torch.save(state, file)
    except RuntimeError as error:
        raise OSError(str(error)) from error  # how torch reports a full disk
    del state
    require_same(written, checksums(torch.load(file, weights_only=True), dtype))
