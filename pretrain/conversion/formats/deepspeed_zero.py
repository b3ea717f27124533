"""DeepSpeed's checkpoints. Under ZeRO the fp32 weights are flat, and sharded across the ranks' optimizer files."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from pretrain.conversion.formats import uer
from pretrain.conversion.formats.state_dict import named_tensors
from pretrain.conversion.sidecar_files import add_sidecars, single
from pretrain.conversion.source import OPTIMIZER_STATE, LazyTensor, SourceModel, abridged, from_saved
from pretrain.conversion.torch_files import SavedTensor, damaged, load_lazily
from pretrain.errors import UserError
from pretrain.storage.text import read_text

_MODEL = "mp_rank_00_model_states.pt"
_MODEL_SHARD = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
_OPTIMIZER = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
_OTHER_PARALLELISM = re.compile(r"mp_rank_(?!00)|^layer_\d|^exp")


def find(path: Path) -> Path | None:
    if _files_in(path):
        return path
    if not (path / "latest").is_file():
        return single(filter(_files_in, path.glob("*")), "Name one of them: no file `latest` says which is the newest.")
    tagged = path / read_text(path / "latest").strip()
    if not _files_in(tagged):
        raise UserError(f"{path / 'latest'} names {tagged}, which holds no checkpoint.", "Name another tag's folder.")
    return tagged


def _files_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("*mp_rank_*_states.pt")) + sorted(folder.glob("layer_*_states.pt"))


def read(folder: Path, _tokenizer: Any = None) -> SourceModel:
    source = SourceModel(folder, files=_files_in(folder), dropped={"optimizer": OPTIMIZER_STATE})
    if odd := [file.name for file in source.files if _OTHER_PARALLELISM.search(file.name)]:
        raise UserError(
            f"{folder} holds {odd[0]}: the model is split by tensor, pipeline or expert parallelism.",
            "Only ZeRO partitions are merged. Save the full model from its script.",
        )
    try:
        if any(folder.glob(_MODEL_SHARD.format("*"))):
            _read_stage_3(source)
        else:
            _read_stages_0_to_2(source)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise UserError(
            f"{folder} has an unknown DeepSpeed checkpoint layout ({error!r}).",
            "Its own zero_to_fp32.py gives a state dict, which converts.",
        ) from error
    add_sidecars(source, folder, folder.resolve().parent)
    return uer.translate(source) if uer.has_uer_names(source.tensors) else source


def _read_stages_0_to_2(source: SourceModel) -> None:
    """The model's file has every tensor, but rounded to the precision of training."""
    (state,) = _load_all(source.path, [_MODEL])
    module = named_tensors(state["module"], source.path / _MODEL)
    source.tensors = from_saved(module)
    if not state.get("param_shapes"):
        if any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in module.values()):
            source.notices.append("This checkpoint names only its 16-bit weights, so those are converted.")
        return
    shards = _optimizer_shards(source, state, f" Or name {_MODEL}, for its weights as rounded in training.")
    masters = {}
    for number, shapes in enumerate(state["param_shapes"]):
        flat = [shard["single_partition_of_fp32_groups"][number] for shard in shards]
        paddings = shards[0].get("param_alignment_paddings")
        start = 0
        for (name, shape), gap in zip(shapes.items(), paddings[number] if paddings else [0] * len(shapes), strict=True):
            masters[module[name]] = _joined(name, shape, [flat], start, math.prod(shape))
            start += math.prod(shape) + gap
        _check_size(source, flat, start, slack=2 * len(shards))
    source.tensors |= {name: replace(masters[saved], name=name) for name, saved in module.items() if saved in masters}


def _read_stage_3(source: SourceModel) -> None:
    """Each rank has an equal shard of every tensor, the last ones padded."""
    (state,) = _load_all(source.path, [_MODEL_SHARD.format(0)])
    shards = _optimizer_shards(source, state)
    states = _load_all(source.path, [_MODEL_SHARD.format(rank) for rank in range(len(shards))])
    if len({other["global_steps"] for other in states}) > 1:
        raise damaged(source.path, "its ranks' files are from different steps")
    tensors = from_saved({name: saved for name, saved in state["module"].items() if name in state["buffer_names"]})
    flats, start = [shard["fp32_flat_groups"] for shard in shards], 0
    for name, shape in (entry for shapes in state["param_shapes"] for entry in shapes.items()):
        part = math.ceil(math.prod(shape) / len(shards))
        tensors[name] = _joined(name, shape, flats, start, part)
        start += part
    for flat in flats:
        _check_size(source, flat, start, slack=1)
    for name, shape in (state.get("frozen_param_shapes") or {}).items():
        fragments = [other["frozen_param_fragments"][name] for other in states]
        tensors[name] = _joined(name, shape, [fragments], 0, math.prod(shape))
    tied = dict(state.get("shared_params") or {})
    source.tensors = tensors | {alias: replace(tensors[n], name=alias) for alias, n in tied.items() if n in tensors}
    source.dropped |= {name: "no rank saved its values" for name in state["module"] if name not in source.tensors}


def _optimizer_shards(source: SourceModel, state: dict[str, Any], alternative: str = "") -> list[dict[str, Any]]:
    pattern = "bf16_" * any(source.path.glob(f"bf16_{_OPTIMIZER.format('*')}")) + _OPTIMIZER
    names = [pattern.format(rank) for rank in range(state["dp_world_size"])]
    return [saved["optimizer_state_dict"] for saved in _load_all(source.path, names, alternative)]


def _load_all(folder: Path, names: Sequence[str], alternative: str = "") -> list[Any]:
    if lost := [name for name in names if not (folder / name).is_file()]:
        raise UserError(f"{folder} lacks {abridged(lost)}.", f"Copy every rank's files there.{alternative}")
    return [load_lazily(folder / name) for name in names]


def _check_size(source: SourceModel, flat: Sequence[SavedTensor], needed: int, slack: int) -> None:
    held = sum(piece.count for piece in flat)
    if not needed <= held < needed + slack:
        raise damaged(source.path, f"its optimizer files hold {held:,} weights where the model has {needed:,}")


def _joined(name: str, shape: tuple[int, ...], flats: list[list[SavedTensor]], start: int, count: int) -> LazyTensor:
    """The same span of each flat vector, concatenated. Each vector is stored in pieces."""

    def read() -> torch.Tensor:
        parts = []
        for pieces in flats:
            first = 0
            for piece in pieces:
                low, high = max(start, first), min(start + count, first + piece.count)
                if low < high:
                    parts.append(piece.read_flat(low - first, high - low))
                first += piece.count
        return (parts[0] if len(parts) == 1 else torch.cat(parts))[: math.prod(shape)].view(shape)

    return LazyTensor(name, shape, read)
