"""Folders of `transformers`, local or on the hub."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.utils import cached_file

from pretrain.conversion.formats.state_dict import read_tensors
from pretrain.conversion.model_card import model_card
from pretrain.conversion.model_config import Overrides, make_config
from pretrain.conversion.sidecar_files import add_sidecars
from pretrain.conversion.source import LazyTensor, SourceModel, abridged, from_safetensors
from pretrain.conversion.stock_model import StockModel
from pretrain.conversion.tensor_matching import stated_class
from pretrain.conversion.writing import WriteOptions, checksums, load_tensors, require_same
from pretrain.data.store.prepared import TARGET_TOKENIZER
from pretrain.engine.memory.release import empty_device_cache
from pretrain.errors import UserError, brief
from pretrain.models.exporting import save_weights, write_model
from pretrain.storage.text import read_json
from pretrain.tokenization.tokenizer import load_tokenizer

GENERATOR = "generator"
CLASSIFIER_FILE = "classifier.safetensors"
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_GENERATION = "generation_config.json"
_ATTACHMENTS = (_GENERATION, TARGET_TOKENIZER)


def find(path: Path) -> Path | None:
    return path if is_loadable(path) or any((path / name).is_file() for name in _WEIGHTS if "index" in name) else None


def is_loadable(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any((folder / name).is_file() for name in _WEIGHTS)


def read(folder: Path, _tokenizer: Any = None) -> SourceModel:
    weights = next(folder / name for name in _WEIGHTS if (folder / name).is_file())
    source = SourceModel(folder, files=[weights], attachments=attachments_in(folder))
    shards = _shards(weights)
    if lost := [shard.name for shard in shards if not shard.is_file()]:
        raise UserError(f"{folder} lacks {abridged(lost)}, which {weights.name} lists.", "Copy the folder again.")
    for shard in shards:
        source.tensors |= read_tensors(shard, source.dropped)
    source.files += [*shards, *source.attachments]
    add_sidecars(source, folder)
    source.has_own_config = "model_type" in source.fields
    if source.has_own_config and get_checkpoint_conversion_mapping(str(source.fields["model_type"])):
        _read_through_transformers(source)
    if find(folder / GENERATOR):
        source.generator = read(folder / GENERATOR)
        source.files += source.generator.files
    if (folder / CLASSIFIER_FILE).is_file():
        source.classifier = from_safetensors(folder / CLASSIFIER_FILE)
        source.files.append(folder / CLASSIFIER_FILE)
    return source


def attachments_in(folder: Path) -> list[Path]:
    return [folder / name for name in _ATTACHMENTS if (folder / name).exists()]


def download(name: str) -> Path:
    """Fetch a model's config, weights and tokenizer into the hub's cache, and return that folder."""

    def fetch(file: str) -> str | None:
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False)

    try:
        folder = Path(str(cached_file(name, "config.json"))).parent
        if weights := next(filter(None, map(fetch, _WEIGHTS)), None):
            for shard in _shards(Path(weights)):
                fetch(shard.name)
        fetch(_GENERATION)
        with suppress(UserError):  # a model without one gets a notice
            load_tokenizer(name)
    except Exception as error:  # the hub client has many errors of its own
        raise UserError(f"{name} is no local path, and the hub says: {brief(error)}", "Check the name.") from error
    return folder


def _shards(weights: Path) -> list[Path]:
    if weights.suffix != ".json":
        return [weights]
    weight_map = read_json(weights).get("weight_map")
    if not isinstance(weight_map, dict):
        raise UserError(f"{weights} has no weight_map.", "Copy the folder again.")
    return [weights.parent / name for name in sorted(set(map(str, weight_map.values())))]


def _read_through_transformers(source: SourceModel) -> None:
    """For the few families whose files hold other tensors than their models, such as fused projections."""
    config = make_config(source, Overrides())
    try:
        model, report = (stated_class(config) or transformers.AutoModel).from_pretrained(  # type: ignore[union-attr]
            source.path, config=config, output_loading_info=True, trust_remote_code=False
        )
    except Exception as error:  # each weight format has errors of its own
        raise UserError(f"Cannot load {source.path}: {brief(error)}", "Check that its config describes it.") from error
    loaded = {name: tensor for name, tensor in model.state_dict().items() if name not in report["missing_keys"]}
    source.tensors = {name: LazyTensor(name, tuple(tensor.shape), tensor.detach) for name, tensor in loaded.items()}
    source.dropped |= dict.fromkeys(sorted(report["unexpected_keys"]), f"no place in {type(model).__name__}")


def write(model: StockModel, folder: Path, options: WriteOptions) -> dict[str, str]:
    source, names = model.source, {name: name for name in model.weights if name not in model.computed}
    folder.mkdir()
    _write_and_reload(model, folder, source.tokenizer, options)
    if model.generator:
        _write_and_reload(model.generator, folder / GENERATOR, source.tokenizer, options)
        names |= {f"{GENERATOR}/{name}": f"{GENERATOR}/{name}" for name in model.generator.weights}
    if source.classifier:
        head = load_tensors(source.classifier, options.dtype)
        save_weights(head, folder / CLASSIFIER_FILE)
        require_same(checksums(head, options.dtype), checksums(load_file(folder / CLASSIFIER_FILE), options.dtype))
        names |= {f"{CLASSIFIER_FILE}/{name}": f"{CLASSIFIER_FILE}/{name}" for name in head}
    for attachment in source.attachments:
        for file in sorted(attachment.iterdir()) if attachment.is_dir() else [attachment]:
            copy = folder / file.relative_to(attachment.parent)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
    if source.tokenizer is not None:
        require_same(source.tokenizer.get_vocab(), load_tokenizer(str(folder)).get_vocab())
    (folder / "README.md").write_text(model_card(model, options.dtype), encoding="utf-8")
    return names


def _write_and_reload(model: StockModel, folder: Path, tokenizer: Any, options: WriteOptions) -> None:
    dtype, weights = options.dtype, load_tensors(model.weights, options.dtype)
    written = checksums(weights, dtype)
    written |= {alias: written[name] for alias, name in model.aliases.items()}
    absent = {*model.missing, *model.computed}
    sizes: dict[str, Any] = {"dtype": dtype, "shard_bytes": options.shard_bytes}
    write_model(folder, model.model_class, model.config, weights, tokenizer, absent=absent - weights.keys(), **sizes)
    del weights
    empty_device_cache(torch.device("cpu"))  # else the freed pages would stay resident while the copy is reloaded
    reloaded = model.model_class.from_pretrained(folder, dtype=dtype)  # type: ignore[attr-defined]
    stored = {name: tensor for name, tensor in reloaded.state_dict().items() if name not in absent}
    require_same({name: value for name, value in written.items() if name not in absent}, checksums(stored, dtype))
