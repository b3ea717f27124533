"""The checkpoint formats, with a module for each, and detecting a source's format."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.checkpoints.finding import is_checkpoint_or_run, open_named
from pretrain.checkpoints.state import RunState
from pretrain.conversion.formats import deepspeed_zero, gluon, huggingface, oneflow, onnx, pretrain_run, state_dict, uer
from pretrain.conversion.heritage import Heritage
from pretrain.conversion.model_card import logged_scores
from pretrain.conversion.source import SourceModel
from pretrain.conversion.stock_model import StockModel
from pretrain.conversion.writing import WriteOptions
from pretrain.distributed import ALONE
from pretrain.errors import UserError
from pretrain.storage.cache import Cache
from pretrain.storage.remote import is_url, stage


class CheckpointFormat(NamedTuple):
    title: str
    find: Callable[[Path], Path | None] | None = None
    """What to read, if the path is of this format."""
    read: Callable[[Path, Any], SourceModel] | None = None
    """Also gets the tokenizer that the user named, if any."""
    write: Callable[[StockModel, Path, WriteOptions], dict[str, str]] | None = None
    """Reloads what it wrote, and returns the stored name of each tensor that it kept."""


# In the order in which they are tried.
FORMATS = {
    "pretrain": CheckpointFormat("a run or checkpoint of pretrain", pretrain_run.find, pretrain_run.read),
    "transformers": CheckpointFormat("a transformers folder", huggingface.find, huggingface.read, huggingface.write),
    "deepspeed": CheckpointFormat("a DeepSpeed checkpoint", deepspeed_zero.find, deepspeed_zero.read),
    "oneflow": CheckpointFormat("a OneFlow snapshot", oneflow.find, oneflow.read),
    "gluonnlp": CheckpointFormat("a GluonNLP .params file", gluon.find, gluon.read),
    "uer": CheckpointFormat("a UER .bin file", uer.find, uer.read, uer.write),
    "state_dict": CheckpointFormat("a PyTorch state dict", state_dict.find, state_dict.read, state_dict.write),
    "onnx": CheckpointFormat("an ONNX model", write=onnx.write),
}


def detect_format(path: Path) -> tuple[str, Path] | None:
    try:
        return next(((name, found) for name, row in FORMATS.items() if row.find and (found := row.find(path))), None)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.", "Check its permissions.") from None


def open_source(name: str, tokenizer: Any, cache: Cache) -> tuple[str, SourceModel]:
    """The format's name, and the source. `tokenizer` replaces the source's tokenizer."""
    path = _local_path(name, cache)
    if not (detected := detect_format(path)):
        titles = ", ".join(row.title for row in FORMATS.values() if row.read)
        raise UserError(f"{name} holds no weights in a known format.", f"Give one of these, unpacked: {titles}.")
    kind, found = detected
    read = FORMATS[kind].read
    assert read, "a format that can be found can be read"
    source = read(found, tokenizer)
    source.run = source.run or pretrain_run.final_state(source.path)
    if source.run:
        source.heritage, source.scores = Heritage.read(source.path, source.run), _scores(source.path, source.run)
    elif not is_url(name) and not Path(name).expanduser().exists():
        source.heritage = replace(source.heritage, base_model=name)
    source.files.append(path)
    if tokenizer is not None:
        own = {} if source.tokenizer is None else source.tokenizer.get_vocab()
        if any(own.get(piece, index) != index for piece, index in tokenizer.get_vocab().items()):
            raise UserError(
                f"The named tokenizer has other ids than the one beside the weights of {name}.",
                "Leave --tokenizer or tokenizer.name out. If the one beside the weights is wrong, remove that.",
            )
        source.tokenizer = tokenizer
    elif source.tokenizer_problem:
        raise UserError(source.tokenizer_problem, "Fix or move it, or name another in --tokenizer or tokenizer.name.")
    return kind, source


def _scores(folder: Path, state: RunState) -> dict[str, float]:
    """`folder` is a run's model/ or one of its checkpoints."""
    parent = folder.resolve().parent
    return logged_scores((parent.parent if parent.name == "checkpoints" else parent) / "metrics.jsonl", state)


def _local_path(name: str, cache: Cache) -> Path:
    if is_url(name):
        is_ours = is_checkpoint_or_run(name)  # then only one checkpoint is fetched
        return open_named(name, "The source", cache, ALONE).path if is_ours else Path(stage(name, "The source", cache))
    path = Path(name).expanduser()
    if name and path.exists():
        return path
    if name.count("/") != 1 or name.startswith(("/", ".", "~")) or path.parent.exists():
        raise UserError(f"{name} does not exist.", "Give a path, a URL, or a hub id with its owner.")
    return huggingface.download(name)
