"""A model card. It holds numbers and the names of built-in things only: never a path, an address or a user's text."""

from typing import Any

import torch

from pretrain.checkpoints.state import RunState
from pretrain.conversion.stock_model import StockModel
from pretrain.engine.optimizers import OPTIMIZERS
from pretrain.objectives import OBJECTIVES


def model_card(model: StockModel, dtype: torch.dtype) -> str:
    config, name = model.config, model.class_name
    shape = {
        "Parameters": model.num_parameters,
        "Layers": getattr(config, "num_hidden_layers", None),
        "Width": getattr(config, "hidden_size", None),
        "Attention heads": getattr(config, "num_attention_heads", None),
        "Vocabulary": getattr(config, "vocab_size", None),
        "Positions": getattr(config, "max_position_embeddings", None),
    }
    lines = ["---", "library_name: transformers", f"tags: [{config.model_type}]", "---", "", f"# {name}", ""]
    lines += [f"Written by `pretrain convert`, in {str(dtype).removeprefix('torch.')}.", ""]
    lines += ["```python", f"from transformers import {name}", "", f"model = {name}.from_pretrained(folder)", "```", ""]
    lines += _table("Model", _formatted(shape))
    if model.missing:
        lines += [f"These weights are absent, so loading initialises them: {', '.join(model.missing)}.", ""]
    if model.parts:
        steps = [f"{part.source.run.progress.steps:,}" for part in model.parts if part.source.run]
        at = f", at steps {'; '.join(steps)}" if len(steps) == len(model.parts) else ""
        lines += [f"The weights are the mean of {len(model.parts)} checkpoints{at}.", ""]
    if model.source.run:
        lines += _table("Training", _training(model.source.run, is_one_step=not model.parts))
    return "\n".join(lines)


def _training(state: RunState, is_one_step: bool) -> dict[str, str]:
    objective, optimizer = state.recorded("objective.name"), state.recorded("optimizer.name")
    names = {
        "Objective": objective if objective in OBJECTIVES else "custom",
        "Optimizer": optimizer if optimizer in OPTIMIZERS else "custom",
    }
    numbers = {
        "Documents in the corpus": state.recorded("data.documents"),
        "Tokens in the corpus": state.recorded("data.tokens"),
        "Longest sequence": state.recorded("data.max_length"),
        "Sequences in a batch": state.recorded("batch.sequences"),
        "Seed": state.recorded("seed"),
    }
    if is_one_step:
        progress = state.progress
        numbers |= {"Steps": progress.steps, "Tokens seen": progress.tokens, "Validation loss": state.eval_loss}
    return names | _formatted(numbers)


def _formatted(values: dict[str, Any]) -> dict[str, str]:
    numbers = {name: value for name, value in values.items() if isinstance(value, int | float)}
    return {name: f"{value:,}" if isinstance(value, int) else f"{value:.4f}" for name, value in numbers.items()}


def _table(title: str, rows: dict[str, str]) -> list[str]:
    return [f"| {title} | |", "| --- | --- |", *(f"| {name} | {value} |" for name, value in rows.items()), ""]
