"""The model that a name stands for: its weights, its objective and the run that made it."""

import logging
from pathlib import Path

import torch
import transformers

from pretrain.build.inputs import Inputs
from pretrain.build.model import create_model
from pretrain.build.starting_point import StartingPoint
from pretrain.checkpoints.finding import is_checkpoint_or_run
from pretrain.checkpoints.history import CheckpointHistory
from pretrain.checkpoints.state import RunState
from pretrain.config.experiment import Experiment
from pretrain.errors import UserError
from pretrain.models.building import ModelSource
from pretrain.objectives import OBJECTIVES
from pretrain.runs.files import FINETUNING, MARKER, run_of
from pretrain.runs.folder import RunFolder
from pretrain.storage.remote import is_url

_OBJECTIVES_BY_HEAD = {
    "ForSequenceClassification": "cls",
    "ForTokenClassification": "tagging",
    "ForCausalLM": "lm",
    "GPT2LMHeadModel": "lm",
    "T5ForConditionalGeneration": "t5",
    "BartForConditionalGeneration": "bart",
}


def newest_weights(name: str) -> str:
    """For a run's folder, its model if it has finished, else its newest checkpoint. Any other name stays."""
    path = Path(name).expanduser()
    if is_url(name):
        return name
    if (path / FINETUNING).is_file():
        if not (path / "model").is_dir():
            raise UserError(f"The fine-tuning in {name} has no model yet.", "Let it finish, or name one seed's run.")
        return str(path / "model")
    if not (path / MARKER).is_file():
        return name
    if RunFolder(path).finished_state():
        return str(path / "model")
    if not is_checkpoint_or_run(name):
        raise UserError(f"The run in {name} has neither a checkpoint nor a model yet.", "Let it run for longer.")
    return CheckpointHistory(path).name_of(CheckpointHistory(path).steps()[0])


def run_state(start: StartingPoint) -> RunState | None:
    """None for a model that is in no run's folder."""
    run = run_of(start.model_name)
    return start.state or (RunFolder(run).finished_state() if run else None)


def trained_objective(start: StartingPoint) -> str:
    if start.state and (trained := start.state.recorded("objective.name")) in OBJECTIVES:
        return trained
    fields = ModelSource.find(start.model_name).fields
    head = next(iter(fields.get("architectures") or ()), "")
    found = next((name for ending, name in _OBJECTIVES_BY_HEAD.items() if head.endswith(ending)), "mlm")
    return "regression" if found == "cls" and len(fields.get("id2label") or ()) == 1 else found


def load_trained_model(experiment: Experiment, start: StartingPoint, inputs: Inputs) -> transformers.PreTrainedModel:
    """It is built with two seeds, since a weight that follows the seed did not come from the source."""
    model = create_model(experiment.model, start, inputs, seed=0)
    logging.disable(logging.WARNING)  # they have just been given
    try:
        other = create_model(experiment.model, start, inputs, seed=1).state_dict()
    finally:
        logging.disable(logging.NOTSET)
    own = model.state_dict()
    if random := [key for key in own if not torch.allclose(own[key], other[key], 0, 0, equal_nan=True)]:
        raise UserError(
            f"{experiment.model.name} has no head for {experiment.objective.name}: {random[0]} would be random.",
            "Name its own objective in objective.name, or train a head with `pretrain finetune`.",
        )
    return model
