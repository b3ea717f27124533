"""Loading tensors in the dtype to write, and checking that what was written loads the same."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from pretrain.conversion.source import LazyTensor, abridged, checksum
from pretrain.errors import RunFailed, UserError


@dataclass(frozen=True)
class WriteOptions:
    dtype: torch.dtype = torch.float32
    shard_bytes: int = 5_000_000_000
    format: str = "transformers"
    overwrite: bool = False


def load_tensors(tensors: Mapping[str, LazyTensor], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """The largest first, so that its temporary copies exist while little else is in memory."""
    largest_first = sorted(tensors, key=lambda name: -math.prod(tensors[name].shape))
    values = {name: _cast(tensors[name], dtype) for name in largest_first}
    return {name: values[name] for name in tensors}


def _cast(stored: LazyTensor, dtype: torch.dtype) -> torch.Tensor:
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
        raise RunFailed(f"The output loads differently: {abridged(differing)}.", "It was removed. Check the disk.")


def save_and_reload(tensors: dict[str, LazyTensor], aliases: dict[str, str], file: Path, dtype: torch.dtype) -> None:
    """A file of `torch.save`, in which tied names share their values."""
    state = load_tensors(tensors, dtype)
    state |= {alias: state[name] for alias, name in aliases.items()}
    written = checksums(state, dtype)
    try:
        torch.save(state, file)
    except RuntimeError as error:
        raise OSError(str(error)) from error  # how torch reports a full disk
    del state
    require_same(written, checksums(torch.load(file, weights_only=True), dtype))
