"""What a run hands on from its starting model without training it."""

from dataclasses import replace
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from pretrain.build.inputs import Inputs
from pretrain.build.length import length_limit
from pretrain.build.starting_point import StartingPoint
from pretrain.conversion.formats import huggingface
from pretrain.conversion.heritage import Heritage
from pretrain.conversion.sentence_files import with_embedding
from pretrain.engine.state import WEIGHT
from pretrain.models.building import first_position
from pretrain.models.embedding import Embedding
from pretrain.models.exporting import UNTRAINED_FILE, carried_names
from pretrain.objectives.builtin.contrastive import Contrastive


def find_heritage(start: StartingPoint, inputs: Inputs, model: transformers.PreTrainedModel, length: int) -> Heritage:
    """As it is after this run, which trains on sequences of that `length`."""
    source = inputs.source
    if not start.folder and not source.is_trained:
        return Heritage(max_length=length)
    folder = start.folder or huggingface.local_folder(source.name)
    heritage = Heritage.read(folder, start.state)
    if not start.folder and not Path(source.name).is_dir():
        heritage = replace(heritage, base_model=source.name)
    # The starting model's own positions, of which the overrides may have added more.
    stored = type(inputs.config).get_config_dict(folder)[0]
    rows = stored.get(inputs.config.attribute_map.get("max_position_embeddings", "max_position_embeddings"))
    # A new tokenizer may have moved the padding id, after which RoBERTa's positions start.
    first = first_position(model) and stored.get("pad_token_id", inputs.config.pad_token_id) + 1
    limits = [limit for limit in (heritage.max_length, rows and rows - first) if limit]
    return replace(heritage, max_length=max(length, min(limits)) if limits else None)


def with_trained_embedding(heritage: Heritage, inputs: Inputs) -> tuple[Heritage, Embedding | None]:
    """An embedding model keeps the length at which it cuts texts, unless this run trains on longer ones."""
    if not (embedding := inputs.embedding):
        return heritage, None
    length = max(embedding.max_length or heritage.max_length or 0, inputs.objective.max_length)
    embedding = replace(embedding, max_length=min(length, length_limit(inputs.model_class, inputs.config)))
    if not isinstance(inputs.objective, Contrastive):
        return heritage, embedding
    embedding = replace(embedding, similarity="cosine")
    return replace(heritage, files=with_embedding(heritage.files, embedding, inputs.config.hidden_size)), embedding


def carried_weights(start: StartingPoint, inputs: Inputs, model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The starting model's pooler and sentence head, if `model` has no place for them."""
    if checkpoint := start.checkpoint:
        file = checkpoint.path / UNTRAINED_FILE
        untrained = load_file(file) if file.exists() else {}
        trained = [key.removeprefix(f"{WEIGHT}/") for key in checkpoint.shapes if key.startswith(f"{WEIGHT}/")]
        return {
            name: (untrained[theirs] if theirs in untrained else checkpoint.read_tensor(f"{WEIGHT}/{theirs}")).clone()
            for name, theirs in carried_names(model, [*trained, *untrained]).items()
        }
    if start.folder or not inputs.source.is_trained:
        return {}
    tensors = huggingface.stored_tensors(huggingface.local_folder(inputs.source.name))
    return {name: tensors[theirs].read().float().clone() for name, theirs in carried_names(model, tensors).items()}
