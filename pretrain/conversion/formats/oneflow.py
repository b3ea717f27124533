"""Snapshots of OneFlow-Benchmark's BERT: a folder for each variable, with its raw float32 values in `out`."""

import math
import re
from pathlib import Path
from typing import Any

import torch

from pretrain.conversion.sidecar_files import add_sidecars
from pretrain.conversion.source import OPTIMIZER_STATE, LazyTensor, SourceModel
from pretrain.conversion.torch_files import damaged, read_values
from pretrain.errors import UserError
from pretrain.storage.text import read_text

_VARIABLE = re.compile(r".*?(-(weights?|bias|gamma|beta)|_embeddings|-output_(weights|bias))")
_RULES = {
    r"bert\.embeddings\.\w+_embeddings": r"\g<0>.weight",
    r"bert\.encoder\.layer_(\d+)\.(.*)": r"bert.encoder.layer.\1.\2",
    r"(cls\.\w+)\.output_(weight|bias)s?": r"\1.\2",
    r"(bert|cls\.predictions)\..*": r"\g<0>",
}
_WIDTH = "bert-embeddings-LayerNorm-gamma"


def find(path: Path) -> Path | None:
    return path if any(path.glob("bert-e*-*/out")) else None


def read(folder: Path, _tokenizer: Any = None) -> SourceModel:
    fields = {"model_type": "bert", "hidden_act": "gelu", "layer_norm_eps": 1e-5}
    source = SourceModel(folder, fields=fields)
    if not (folder / "snapshot_done").exists():
        if any(folder.glob("System-*")):
            raise damaged(folder, "it lacks snapshot_done, which training writes last")
        source.notices.append("It has no snapshot_done, which is as expected only if TensorFlow's weights made it.")
    width = _count(folder / _WIDTH)
    for variable in sorted(path for path in folder.iterdir() if path.is_dir()):
        if variable.name.startswith("System-"):
            source.dropped[variable.name] = "the state of training"
        elif _VARIABLE.fullmatch(variable.name):
            source.tensors[variable.name.replace("-", ".")] = _stored(variable, width)
            source.files.append(variable / "out")
        else:
            source.dropped[variable.name] = OPTIMIZER_STATE if _VARIABLE.match(variable.name) else "no part of BERT"
    source.rename(_RULES, required=r"bert\.")
    return add_sidecars(source, folder, folder.resolve().parent)


def _count(variable: Path) -> int:
    if not (variable / "out").is_file():
        raise UserError(f"{variable.parent} lacks {variable.name}/out.", "Copy the snapshot again.")
    size = (variable / "out").stat().st_size
    if not size or size % 4:
        raise damaged(variable / "out", f"{size:,} bytes are not float32 values")
    return size // 4


def _stored(variable: Path, width: int) -> LazyTensor:
    name, count = variable.name, _count(variable)
    if (variable / "meta").is_file():  # early snapshots have none
        meta = read_text(variable / "meta")
        if not re.search(r"data_type:\s*kFloat\b", meta):
            raise UserError(f"{variable / 'meta'} names another type than kFloat.", "Only float32 snapshots convert.")
        if (expected := math.prod(map(int, re.findall(r"dim:\s*(\d+)", meta)))) != count:
            raise damaged(variable / "out", f"it has {count:,} values instead of {expected:,}")
    stored = LazyTensor(name, (count,), lambda: read_values(variable / "out", 0, count, torch.float32))
    if name.endswith(("bias", "gamma", "beta")):
        return stored
    if count % width:
        raise damaged(variable / "out", f"its {count:,} values do not form rows of {width:,}")
    shape = (width, count // width) if name.endswith("intermediate-dense-weight") else (count // width, width)
    if name.endswith("-weight"):  # stored as (in, out)
        return stored.map(lambda values: values.view(shape).T.contiguous(), shape[::-1])
    return stored.map(lambda values: values.view(shape), shape)
