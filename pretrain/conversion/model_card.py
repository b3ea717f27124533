"""A model card. Apart from a hub id and the config's labels, it holds numbers and the names of built-in things only."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers
import yaml
from huggingface_hub import ModelCardData, metadata_load
from safetensors import safe_open

from pretrain.checkpoints.state import RunState
from pretrain.conversion.carried_files import MODULES
from pretrain.engine.optimizers import OPTIMIZERS
from pretrain.models.subclasses import CUSTOM_CLASS
from pretrain.objectives import OBJECTIVES

CARD = "README.md"
_OUR_TAG = "pretrain"
_EMBEDDING = "sentence-similarity"
_MOST_LABELS = 200
# Any other metric's name may hold that of a user's validation set.
_METRICS = "accuracy f1 micro_f1 macro_f1 exact_match precision recall matthews pearson spearman".split()
_TASKS = {
    "fill-mask": transformers.MODEL_FOR_MASKED_LM_MAPPING,
    "text-classification": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "token-classification": transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    "question-answering": transformers.MODEL_FOR_QUESTION_ANSWERING_MAPPING,
    "text-generation": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
}
_CALLS = {
    "fill-mask": 'f"An {pipe.tokenizer.mask_token}."',
    "text-generation": '"An example", max_new_tokens=5',
}


def write_card(
    folder: Path,
    base_model: str | None,
    state: RunState | None,
    scores: Mapping[str, float],
    notes: Sequence[str] = (),
    is_one_step: bool = True,
) -> None:
    """Describes the model that the folder holds."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    name, task = config.architectures[0], _task(folder, config, state)
    shape = {
        "Parameters": sum(map(_count_values, folder.glob("model*.safetensors"))),
        "Layers": getattr(config, "num_hidden_layers", None),
        "Width": getattr(config, "hidden_size", None),
        "Attention heads": getattr(config, "num_attention_heads", None),
        "Vocabulary": getattr(config, "vocab_size", None),
        "Positions": getattr(config, "max_position_embeddings", None),
    }
    lines = [_header(base_model, [config.model_type], task, list(scores)), f"# {name}", ""]
    origin = f", starting from `{base_model}`" * bool(base_model)
    lines += [f"Written by `pretrain`, in {str(config.dtype).removeprefix('torch.')}{origin}.", ""]
    lines += ['Run this in the model\'s folder, or replace `"."` with its path or its hub id:', ""]
    example = _example(folder, name, task, config.problem_type)
    if getattr(config, CUSTOM_CLASS, None):
        load = f'model = {name}.from_pretrained(".")'
        example = [f"# It has custom modules or code. Define {name} with those first, or they are left out.", load]
    lines += ["```python", *example, "```", ""]
    lines += _table("Model", _formatted(shape))
    if task.endswith("classification") and config.num_labels <= _MOST_LABELS:
        labels = [label for _, label in sorted(config.id2label.items())]
        lines += ["The labels, in the order of their ids:", "", f"    {json.dumps(labels, ensure_ascii=False)}", ""]
    lines += [line for note in notes for line in (note, "")]
    if state:
        lines += _table("Training", _training(state, is_one_step))
    if scores:
        lines += _table("Validation", _formatted(scores))
    (folder / CARD).write_text("\n".join(lines), encoding="utf-8")


def record_base_model(folder: Path, base_model: str | None) -> None:
    """A card with nothing else, for a checkpoint."""
    if base_model:
        (folder / CARD).write_text(_header(base_model, [], None, []), encoding="utf-8")


def recorded_base_model(folder: Path) -> str | None:
    """Only from a card of ours, since other programs write local paths there."""
    with suppress(OSError, ValueError, TypeError, yaml.YAMLError):
        data = metadata_load(folder / CARD) or {}
        if _OUR_TAG in (data.get("tags") or ()) and isinstance(data.get("base_model"), str):
            return data["base_model"]
    return None


def logged_scores(metrics_file: Path, state: RunState) -> dict[str, float]:
    """The other metrics of the evaluation that gave the state's loss, if the run's metrics are there."""
    with suppress(OSError, ValueError), metrics_file.open("rb") as file:
        for line in map(json.loads, (line for line in file if b'"eval_loss"' in line)):
            if state.eval_loss is not None and line["eval_loss"] == state.eval_loss:
                return {name: line[f"eval_{name}"] for name in _METRICS if line.get(f"eval_{name}") is not None}
    return {}


def _header(base_model: str | None, tags: list[str], task: str | None, metrics: list[str]) -> str:
    data = ModelCardData(
        library_name="sentence-transformers" if task == _EMBEDDING else "transformers",
        base_model=base_model,
        pipeline_tag=task,
        tags=[*tags, _OUR_TAG],
        metrics=metrics or None,
    )
    return f"---\n{data.to_yaml()}\n---\n"


def _task(folder: Path, config: transformers.PreTrainedConfig, state: RunState | None) -> str:
    name = config.architectures[0]
    if name.endswith(("ForConditionalGeneration", "MTModel")):
        return "translation" if config.model_type == "marian" else "text2text-generation"
    tasks = [task for task, models in _TASKS.items() if getattr(models.get(type(config), None), "__name__", "") == name]
    if name.endswith("ForPreTraining") and config.model_type != "electra":
        tasks = ["fill-mask"]
    if tasks[:1] == ["fill-mask"]:
        file = folder / "tokenizer_config.json"
        lacks_mask = file.is_file() and not json.loads(file.read_bytes()).get("mask_token")
        if lacks_mask or (state and state.recorded("objective.name") == "prefixlm"):  # whose head looks a token ahead
            tasks = []
    is_embedding = name.endswith("Model") and (folder / MODULES).is_file()
    return tasks[0] if tasks else _EMBEDDING if is_embedding else "feature-extraction"


def _example(folder: Path, class_name: str, task: str, problem_type: str | None) -> list[str]:
    load = f'model = {class_name}.from_pretrained(".")'
    if not (folder / "tokenizer_config.json").is_file():
        return [f"from transformers import {class_name}", "", load]
    if task == _EMBEDDING:
        return [
            "from sentence_transformers import SentenceTransformer",
            "",
            'model = SentenceTransformer(".")',
            'print(model.similarity(model.encode_query(["A query"]), model.encode_document(["A document."])))',
        ]
    if task in _TASKS and task != "question-answering":  # transformers 5 has no pipeline for that
        call = _CALLS.get(task, '"An example."') + ", top_k=None" * (problem_type == "multi_label_classification")
        return ["from transformers import pipeline", "", f'pipe = pipeline("{task}", ".")', f"print(pipe({call}))"]
    lines = [f"from transformers import AutoTokenizer, {class_name}", "", load]
    lines += ['tokenizer = AutoTokenizer.from_pretrained(".")']
    if task == "question-answering":
        return [
            *lines,
            'inputs = tokenizer("Who is there?", "Ann is there.", return_tensors="pt")',
            "output = model(**inputs)",
            "start, end = output.start_logits.argmax(), output.end_logits.argmax()",
            "print(tokenizer.decode(inputs.input_ids[0, start : end + 1]))",
        ]
    lines += ['ids = tokenizer("An example.", return_tensors="pt").input_ids']
    if task == "feature-extraction":
        return [*lines, "print(model.base_model(ids).last_hidden_state)"]
    if (folder / "target_tokenizer").is_dir():
        lines += ['tokenizer = AutoTokenizer.from_pretrained(".", subfolder="target_tokenizer")']
    return [*lines, "print(tokenizer.decode(model.generate(ids, max_new_tokens=10)[0], skip_special_tokens=True))"]


def _count_values(file: Path) -> int:
    with safe_open(file, "pt") as tensors:
        return sum(math.prod(tensors.get_slice(name).get_shape()) for name in tensors.keys())  # noqa: SIM118


def _training(state: RunState, is_one_step: bool) -> dict[str, str]:
    objective, optimizer = state.recorded("objective.name"), state.recorded("optimizer.name")
    names = {
        "Objective": objective if objective in OBJECTIVES else "custom",
        "Optimizer": optimizer if optimizer in OPTIMIZERS else "custom",
    }
    if state.phase_number:
        names["Phases"] = f"{state.phase_number + 1}. The objective, corpus, sequences and batch are the last one's."
    numbers = {
        "Documents in the corpus": state.recorded("data.documents"),
        "Tokens in the corpus": state.recorded("data.tokens"),
        "Longest sequence": state.recorded("data.max_length"),
        "Sequences in a batch": state.recorded("batch.sequences"),
        "Seed": state.recorded("seed"),
    }
    if is_one_step:
        tokens = state.progress.tokens if state.exported_step == state.progress.steps else None
        numbers |= {"Steps": state.exported_step, "Tokens seen": tokens, "Validation loss": state.eval_loss}
    return names | _formatted(numbers)


def _formatted(values: Mapping[str, Any]) -> dict[str, str]:
    numbers = {name: value for name, value in values.items() if isinstance(value, int | float)}
    return {name: f"{value:,}" if isinstance(value, int) else f"{value:.4f}" for name, value in numbers.items()}


def _table(title: str, rows: dict[str, str]) -> list[str]:
    return [f"| {title} | |", "| --- | --- |", *(f"| {name} | {value} |" for name, value in rows.items()), ""]
