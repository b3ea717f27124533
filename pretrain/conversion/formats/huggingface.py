"""Folders of `transformers`, local or on the hub."""

import functools
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.utils import cached_file

from pretrain.conversion import carried_files
from pretrain.conversion.formats.state_dict import read_tensors
from pretrain.conversion.heritage import Heritage
from pretrain.conversion.model_card import write_card
from pretrain.conversion.sidecar_files import add_sidecars
from pretrain.conversion.source import LazyTensor, SourceModel, abridged, from_safetensors
from pretrain.conversion.stock_model import StockModel
from pretrain.conversion.tensor_matching import stated_class
from pretrain.conversion.writing import WriteOptions, checksums, load_tensors, require_same
from pretrain.data.store.prepared import TARGET_TOKENIZER
from pretrain.engine.memory.release import empty_device_cache
from pretrain.errors import UserError, brief
from pretrain.models.building import ModelSource
from pretrain.models.config_checks import refuse_other_code
from pretrain.models.exporting import save_weights, write_model
from pretrain.models.transformers_4 import with_equal_biases
from pretrain.storage.text import read_json
from pretrain.tokenization.tokenizer import load_tokenizer

GENERATOR = "generator"
CLASSIFIER_FILE = "classifier.safetensors"
# Without a connection, what the cache holds is all that there is.
_LENIENT = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_GENERATION = "generation_config.json"
_ATTACHMENTS = (_GENERATION, TARGET_TOKENIZER)


def find(path: Path) -> Path | None:
    return path if is_loadable(path) or any((path / name).is_file() for name in _WEIGHTS if "index" in name) else None


def is_loadable(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any((folder / name).is_file() for name in _WEIGHTS)


def read(folder: Path, _tokenizer: Any = None) -> SourceModel:
    weights = next(folder / name for name in _WEIGHTS if (folder / name).is_file())
    source = SourceModel(folder, files=[weights], attachments=attachments_in(folder), heritage=Heritage.read(folder))
    shards = _shards(weights)
    if lost := [shard.name for shard in shards if not shard.is_file()]:
        raise UserError(f"{folder} lacks {abridged(lost)}, which {weights.name} lists.", "Copy the folder again.")
    for shard in shards:
        source.tensors |= read_tensors(shard, source.dropped)
    source.files += [*shards, *source.attachments, *(folder / name for name in source.heritage.files)]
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


def stored_tensors(folder: Path) -> dict[str, LazyTensor]:
    weights = [folder / name for name in _WEIGHTS if (folder / name).is_file()][:1]
    return {name: t for file in weights for shard in _shards(file) for name, t in read_tensors(shard, {}).items()}


def download(name: str) -> Path:
    """Fetch a model and its tokenizer into the hub's cache, and return that folder."""
    folder = local_folder(name)
    with suppress(UserError):  # a model without one gets a notice
        load_tokenizer(name)
    return folder


def local_folder(name: str) -> Path:
    """For a hub id, the folder in the hub's cache, with the weights and all that goes with them."""
    if Path(name).is_dir():
        return Path(name)
    fetch = functools.partial(cached_file, name, **_LENIENT)

    def fetch_weights(prefix: str) -> None:
        if weights := next(filter(None, (fetch(prefix + file) for file in _WEIGHTS)), None):
            for shard in _shards(Path(weights)):
                fetch(prefix + shard.name)

    try:
        folder = Path(str(cached_file(name, "config.json"))).parent
        fetch_weights("")
        for file in (_GENERATION, CLASSIFIER_FILE, "tokenizer_config.json", *carried_files.LICENSES):
            fetch(file)
        for file in carried_files.SENTENCE_SETTINGS if fetch(carried_files.MODULES) else ():
            fetch(file)
        for part in (GENERATOR, *carried_files.module_folders(folder)):
            if fetch(f"{part}/config.json"):
                fetch_weights(f"{part}/")
    except Exception as error:  # the hub client has many errors of its own
        raise UserError(f"{name} is no local path, and the hub says: {brief(error)}", "Check the name.") from error
    return folder


def embedding_folder(name: str) -> Path | None:
    """The folder of a sentence-transformers model. For any other, no weights are downloaded."""
    try:
        has_modules = cached_file(name, carried_files.MODULES, **_LENIENT)
    except (OSError, ValueError):  # a model in memory may name a folder that is gone
        return None
    return local_folder(name) if has_modules else None


def _shards(weights: Path) -> list[Path]:
    if weights.suffix != ".json":
        return [weights]
    weight_map = read_json(weights).get("weight_map")
    if not isinstance(weight_map, dict):
        raise UserError(f"{weights} has no weight_map.", "Copy the folder again.")
    return [weights.parent / name for name in sorted(set(map(str, weight_map.values())))]


def _read_through_transformers(source: SourceModel) -> None:
    """For the few families whose files hold other tensors than their models, such as fused projections."""
    refuse_other_code(str(source.path), source.fields, {"auto_map": None})  # which the overrides may still settle
    config, stored = ModelSource(str(source.path), source.fields, is_trained=True).config({}, None), source.tensors
    try:
        model, report = (stated_class(config) or transformers.AutoModel).from_pretrained(  # type: ignore[union-attr]
            source.path, config=config, output_loading_info=True, trust_remote_code=False
        )
    except Exception as error:  # each weight format has errors of its own
        raise UserError(f"Cannot load {source.path}: {brief(error)}", "Check that its config describes it.") from error
    loaded = {name: tensor for name, tensor in model.state_dict().items() if name not in report["missing_keys"]}
    source.tensors = {name: LazyTensor(name, tuple(tensor.shape), tensor.detach) for name, tensor in loaded.items()}
    unused = {name: stored[name] for name in sorted(report["unexpected_keys"]) if name in stored}
    source.tensors |= unused  # to be carried over, dropped or refused like those of any other family
    source.dropped |= dict.fromkeys(
        sorted(report["unexpected_keys"] - unused.keys()), f"no place in {type(model).__name__}"
    )


def write(model: StockModel, folder: Path, options: WriteOptions) -> dict[str, str]:
    source, names = model.source, {name: name for name in model.weights | model.carried if name not in model.computed}
    heritage, tokenizer = source.heritage, source.heritage.limited(source.tokenizer)
    folder.mkdir()
    _write_and_reload(model, folder, tokenizer, options)
    if model.generator:
        _write_and_reload(model.generator, folder / GENERATOR, tokenizer, options)
        write_card(folder / GENERATOR, heritage.base_model, source.run, {}, is_one_step=False)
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
    carried_files.write_carried_files(heritage.files, folder, getattr(model.config, "hidden_size", None))
    scores = {} if model.parts else source.scores
    write_card(folder, heritage.base_model, source.run, scores, _notes(model), is_one_step=not model.parts)
    return names


def _notes(model: StockModel) -> list[str]:
    notes = [f"These weights are absent, so loading initialises them: {', '.join(model.missing)}."] * bool(
        model.missing
    )
    if model.parts:
        steps = [f"{part.source.run.progress.steps:,}" for part in model.parts if part.source.run]
        at = f", at steps {'; '.join(steps)}" if len(steps) == len(model.parts) else ""
        notes.append(f"The weights are the mean of {len(model.parts)} checkpoints{at}.")
    return notes


def _write_and_reload(model: StockModel, folder: Path, tokenizer: Any, options: WriteOptions) -> None:
    dtype, weights = options.dtype, load_tensors(model.weights | model.carried, options.dtype)
    weights = with_equal_biases(weights) if model.source.run else weights  # as the run exports them
    written = checksums(weights, dtype)
    written |= {alias: written[name] for alias, name in model.aliases.items()}
    absent = {*model.missing, *model.computed}
    how: dict[str, Any] = {"dtype": dtype, "shard_bytes": options.shard_bytes, "is_verbatim": True}
    write_model(folder, model.model_class, model.config, weights, tokenizer, absent=absent - weights.keys(), **how)
    del weights
    empty_device_cache(torch.device("cpu"))  # else the freed pages would stay resident while the copy is reloaded
    reloaded = model.model_class.from_pretrained(folder, dtype=dtype)  # type: ignore[attr-defined]
    stored = {name: tensor for name, tensor in reloaded.state_dict().items() if name not in absent}
    stored |= {name: tensor.read() for name, tensor in stored_tensors(folder).items() if name in model.carried}
    require_same({name: value for name, value in written.items() if name not in absent}, checksums(stored, dtype))
