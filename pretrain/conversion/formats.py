"""The formats, and recognising a source."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.checkpoints.finding import is_checkpoint_or_run, open_named
from pretrain.conversion import gluon, oneflow, pretrained, runs, state_dict, uer, zero
from pretrain.conversion.source import Source
from pretrain.conversion.stock_model import Model
from pretrain.conversion.writing import Output
from pretrain.distributed import ALONE
from pretrain.errors import UserError
from pretrain.storage.cache import Cache
from pretrain.storage.remote import is_url, stage


class Format(NamedTuple):
    title: str
    find: Callable[[Path], Path | None]
    """What to read, if the path is of this format."""
    read: Callable[[Path, Any], Source]
    """Also gets the tokenizer that the user named, if any."""
    write: Callable[[Model, Path, Output], dict[str, str]] | None = None
    """Loads its work again, and gives the stored name of each tensor that it kept."""


# In the order in which they are tried.
FORMATS = {
    "pretrain": Format("a run or checkpoint of pretrain", runs.find, runs.read),
    "transformers": Format("a transformers folder", pretrained.find, pretrained.read, pretrained.write),
    "deepspeed": Format("a DeepSpeed checkpoint", zero.find, zero.read),
    "oneflow": Format("a OneFlow snapshot", oneflow.find, oneflow.read),
    "gluonnlp": Format("a GluonNLP .params file", gluon.find, gluon.read),
    "uer": Format("a UER .bin file", uer.find, uer.read, uer.write),
    "state_dict": Format("a PyTorch state dict", state_dict.find, state_dict.read, state_dict.write),
}


def recognise(path: Path) -> tuple[str, Path] | None:
    try:
        return next(((name, found) for name, row in FORMATS.items() if (found := row.find(path))), None)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.", "Check its permissions.") from None


def open_source(name: str, tokenizer: Any, cache: Cache) -> tuple[str, Source]:
    """The format's name, and the source. `tokenizer` takes the place of the source's own."""
    path = _local_path(name, cache)
    if not (recognised := recognise(path)):
        titles = ", ".join(row.title for row in FORMATS.values())
        raise UserError(f"{name} holds no weights in a known format.", f"Give one of these, unpacked: {titles}.")
    kind, found = recognised
    source = FORMATS[kind].read(found, tokenizer)
    source.run = source.run or runs.final_state(source.path)
    source.files.append(path)
    if tokenizer is not None:
        if source.tokenizer is not None and source.tokenizer.get_vocab() != tokenizer.get_vocab():
            source.notices.append("The named tokenizer has other ids than the one beside the weights.")
        source.tokenizer = tokenizer
    elif source.tokenizer_problem:
        raise UserError(source.tokenizer_problem, "Mend or move it, or name another in --tokenizer or tokenizer.name.")
    return kind, source


def _local_path(name: str, cache: Cache) -> Path:
    if is_url(name):
        is_ours = is_checkpoint_or_run(name)  # of which one checkpoint is enough to fetch
        return open_named(name, "The source", cache, ALONE).path if is_ours else Path(stage(name, "The source", cache))
    path = Path(name).expanduser()
    if name and path.exists():
        return path
    if name.count("/") != 1 or name.startswith(("/", ".", "~")) or path.parent.exists():
        raise UserError(f"{name} does not exist.", "Give a path, a URL, or a hub id with its owner.")
    return pretrained.download(name)
