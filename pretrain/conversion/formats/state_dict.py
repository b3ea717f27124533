"""A file of tensors by name, such as the `pytorch_model.bin` of pytorch-pretrained-BERT."""

import re
from pathlib import Path
from typing import Any

from pretrain.conversion.sidecar_files import add_sidecars, single
from pretrain.conversion.source import OPTIMIZER_STATE, LazyTensor, SourceModel, abridged, from_safetensors, from_saved
from pretrain.conversion.stock_model import StockModel
from pretrain.conversion.torch_files import SavedTensor, is_torch_file, load_lazily
from pretrain.conversion.writing import WriteOptions, save_and_reload
from pretrain.errors import UserError

_USUAL_FILES = ("pytorch_model.bin", "model.safetensors", "model.bin")
_OTHER_FILES = re.compile(r".*\.(bin(-\d+)?|pt|pth|safetensors)")
_CONTAINERS = ("model", "module", "state_dict", "model_state_dict")
"""Where training scripts keep the weights, beside their optimizer's state."""


def find(path: Path) -> Path | None:
    if not path.is_dir():
        return path if _OTHER_FILES.fullmatch(path.name) or is_torch_file(path) else None
    usual = next((path / name for name in _USUAL_FILES if (path / name).is_file()), None)
    return usual or single(file for file in path.iterdir() if _OTHER_FILES.fullmatch(file.name))


def read(file: Path, _tokenizer: Any = None) -> SourceModel:
    source = SourceModel(file, files=[file])
    source.tensors = read_tensors(file, source.dropped)
    return add_sidecars(source, file.parent)


def read_tensors(file: Path, dropped: dict[str, str]) -> dict[str, LazyTensor]:
    if file.suffix == ".safetensors":
        return from_safetensors(file)
    if not is_torch_file(file):
        raise UserError(f"{file} is not a torch.save file, or is cut short.", "Name the weights, or copy them again.")
    saved = load_lazily(file)
    if isinstance(saved, dict) and (key := next((k for k in _CONTAINERS if isinstance(saved.get(k), dict)), None)):
        for other in (str(name) for name, value in saved.items() if name != key and value is not None):
            dropped[other] = OPTIMIZER_STATE if "optim" in other else "saved beside the weights"
        saved = saved[key]
    return from_saved(named_tensors(saved, file))


def named_tensors(saved: object, file: Path) -> dict[str, SavedTensor]:
    remedy = "No object is ever built from a file, as that could run code. Save the model's state_dict()."
    if not isinstance(saved, dict) or not saved:
        raise UserError(f"{file} holds no state dict.", remedy)
    if others := [str(k) for k, value in saved.items() if not (isinstance(k, str) and isinstance(value, SavedTensor))]:
        raise UserError(f"{file} holds something other than a tensor under {abridged(others)}.", remedy)
    return saved


def write(model: StockModel, file: Path, options: WriteOptions) -> dict[str, str]:
    save_and_reload(model.weights, model.aliases, file, options.dtype)
    return {name: name for name in model.weights}
