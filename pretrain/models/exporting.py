"""Writing a folder that stock transformers loads."""

import copy
from collections.abc import Mapping
from pathlib import Path

import torch
import transformers

from pretrain.models.building import first_position
from pretrain.storage.atomic import atomic


def export_model(
    folder: Path,
    model_class: type,
    config: transformers.PreTrainedConfig,
    weights: Mapping[str, torch.Tensor],
    tokenizer: transformers.PreTrainedTokenizerBase,
) -> None:
    """`weights` has each tied parameter once, under its first name."""
    with torch.device("meta"):
        model = model_class._from_config(copy.deepcopy(config), dtype=torch.float32)  # type: ignore[attr-defined]
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    state = {name: weights[first_names.get(tensor, name)] for name, tensor in model.state_dict(keep_vars=True).items()}
    if positions := getattr(config, "max_position_embeddings", None):
        tokenizer.model_max_length = min(tokenizer.model_max_length, positions - first_position(model))
    with atomic(folder) as draft:
        model.save_pretrained(draft, state_dict=state)
        save_tokenizer(tokenizer, draft)
        for file in draft.glob("*.safetensors"):
            file.chmod(draft.stat().st_mode & 0o666)  # safetensors leaves its files private


def save_tokenizer(tokenizer: transformers.PreTrainedTokenizerBase, folder: Path) -> None:
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:
        if type(error) is not Exception:
            raise
        raise OSError(str(error)) from error  # how `tokenizers` reports a full disk
