"""Writing the model and the files that go with it."""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from pretrain.build.inputs import Inputs
from pretrain.data.store.prepared import TARGET_TOKENIZER
from pretrain.models.exporting import UNTRAINED_FILE, save_weights
from pretrain.storage.atomic import writing
from pretrain.tokenization.tokenizer import save_tokenizer


def model_files(inputs: Inputs, model: Any, untrained: dict[str, torch.Tensor]) -> dict[str, bytes]:
    """The config, the tokenizer and what no optimizer holds, which make a checkpoint usable on its own."""
    with writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        inputs.config.save_pretrained(folder)
        save_tokenizer(inputs.tokenizer, folder)
        save_generation_files(inputs, model, folder)
        if untrained:
            save_weights(untrained, folder / UNTRAINED_FILE)
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def save_generation_files(inputs: Inputs, model: Any, folder: Path) -> None:
    """The model's settings for generating text, and its decoder's own tokenizer, if it has them."""
    if model.can_generate():
        with suppress(ValueError):  # a stored one may hold settings that transformers now refuses
            model.generation_config.save_pretrained(folder)
    if inputs.objective.target_vocabulary.fingerprint != inputs.vocabulary.fingerprint:
        save_tokenizer(inputs.target_tokenizer, folder / TARGET_TOKENIZER)
