"""Any source as `model.name`: converted into the cache, by one process of each host."""

import logging
from pathlib import Path

from pretrain.config.experiment import Experiment
from pretrain.conversion import pretrained
from pretrain.conversion.formats import FORMATS, open_source, recognise
from pretrain.conversion.model_config import Overrides
from pretrain.conversion.pipeline import quietly
from pretrain.conversion.source import MERGED, OPTIMIZER_STATE, some
from pretrain.conversion.stock_model import fit
from pretrain.conversion.writing import Output
from pretrain.errors import UserError
from pretrain.storage.cache import Cache, file_version
from pretrain.storage.remote import stage
from pretrain.tokenization.tokenizer import load_tokenizer

_VERSION = 1
"""Raise it when the same source would convert differently."""
_NOTICES = "notices.txt"

log = logging.getLogger(__name__)


def as_transformers_folder(name: str, experiment: Experiment, cache: Cache) -> str:
    """A name that transformers loads as it is, or that is of no known format, comes back unchanged."""
    path, settings = Path(name).expanduser(), experiment.tokenizer
    if not path.exists() or pretrained.is_loadable(path) or not recognise(path):
        return name
    tokenizer = None
    if settings.name:
        tokenizer = load_tokenizer(stage(settings.name, "tokenizer.name", cache), settings.lowercase, settings.kind)
    kind, source = open_source(name, tokenizer, cache)
    if source.tokenizer is None:
        raise UserError(f"model.name: {name} has no tokenizer.", "Name the one it was trained with in tokenizer.name.")
    overrides = Overrides(experiment.model.overrides, "model.overrides").describing()

    def make(draft: Path) -> None:
        with quietly():
            pretrained.write(fit(source, overrides), draft, Output())
        dropped = [tensor for tensor, reason in source.dropped.items() if reason not in (OPTIMIZER_STATE, MERGED)]
        notices = source.notices + [f"Left out: {some(dropped)}."] * bool(dropped)
        (draft / _NOTICES).write_text("\n".join(notices), encoding="utf-8")

    log.info("%s is %s, which is converted once, into the cache", name, FORMATS[kind].title)
    files = sorted(file_version(file) for file in source.files if file.is_file())
    key = [_VERSION, files, dict(overrides.fields), source.tokenizer.backend_tokenizer.to_str()]
    folder = cache.get("converted", key, make)
    for notice in (folder / _NOTICES).read_text(encoding="utf-8").splitlines():
        log.warning("%s: %s", name, notice)
    return str(folder)
