"""The model that a name stands for: its weights, its objective and the run that made it."""

import logging
from pathlib import Path

import torch
import transformers

from pretrain.build.inputs import Inputs
from pretrain.build.model import create_model
from pretrain.build.starting_point import StartingPoint
from pretrain.checkpoints.finding import is_checkpoint_or_run
from pretrain.checkpoints.locating import find_model, run_of
from pretrain.checkpoints.run_marker import RunMarker
from pretrain.checkpoints.state import RunState
from pretrain.config.experiment import Experiment
from pretrain.conversion.formats.huggingface import local_folder
from pretrain.conversion.sentence_files import is_embedding_model
from pretrain.errors import UserError
from pretrain.models.building import ModelSource
from pretrain.models.given import GivenModel
from pretrain.objectives import OBJECTIVES
from pretrain.objectives.builtin.multilabel import PROBLEM_TYPE
from pretrain.storage.run_layout import MARKER

_OBJECTIVES_BY_HEAD = {
    "ForSequenceClassification": "cls",
    "ForTokenClassification": "tagging",
    "ForQuestionAnswering": "qa",
    "ForCausalLM": "lm",
    "GPT2LMHeadModel": "lm",
    "BertLMHeadModel": "lm",
    "T5ForConditionalGeneration": "t5",
    "BartForConditionalGeneration": "bart",
}


def newest_weights(name: str) -> str:
    """A run that has not finished stays as it is, since it stands for its newest intact checkpoint."""
    name = find_model(name)
    if (Path(name).expanduser() / MARKER).is_file() and not is_checkpoint_or_run(name):
        raise UserError(f"The run in {name} has neither a checkpoint nor a model yet.", "Let it run for longer.")
    return name


def run_state(start: StartingPoint) -> RunState | None:
    """None for a model that is in no run's folder."""
    marker = RunMarker.of(run) if (run := run_of(start.model_name)) else None
    return start.state or (marker.finished if marker else None)


def trained_objective(start: StartingPoint, given: GivenModel | None = None) -> str:
    if start.state and (trained := start.state.recorded("objective.name")) in OBJECTIVES:
        return "mlm" if trained == "distill" else trained  # outside its run, a student has no teacher
    source = None if given else ModelSource.find(start.model_name)
    fields = source.fields if source else given.fields if given else {}
    head = next(iter(fields.get("architectures") or ()), "")
    found = next((name for ending, name in _OBJECTIVES_BY_HEAD.items() if head.endswith(ending)), "mlm")
    if found == "mlm" and head.endswith("Model") and source and source.is_trained:
        return "contrastive" if is_embedding_model(local_folder(source.name)) else found
    if found == "cls" and fields.get("problem_type") == PROBLEM_TYPE:
        return "multilabel"
    return "regression" if found == "cls" and len(fields.get("id2label") or ()) == 1 else found


def load_trained_model(experiment: Experiment, start: StartingPoint, inputs: Inputs) -> transformers.PreTrainedModel:
    """It is built with two seeds, since a weight that follows the seed did not come from the source."""
    model = create_model(experiment.model, start, inputs, seed=0)
    logging.disable(logging.WARNING)  # they have just been given
    try:
        other = create_model(experiment.model, start, inputs, seed=1).state_dict()
    finally:
        logging.disable(logging.NOTSET)
    own = {key: tensor for key, tensor in model.state_dict().items() if not key.startswith("pooler.")}  # it is not used
    if random := [key for key in own if not torch.allclose(own[key], other[key], 0, 0, equal_nan=True)]:
        raise UserError(
            f"{experiment.model.name} has no head for {experiment.objective.name}: {random[0]} would be random.",
            "Name its own objective in objective.name, or train a head with `pretrain finetune`.",
        )
    return model
