"""Telling a task what is known of its classes before its files are read."""

import unicodedata

import transformers

from pretrain.build.starting_point import StartingPoint
from pretrain.config.experiment import DataConfig
from pretrain.errors import UserError
from pretrain.objectives.base import Objective
from pretrain.objectives.task import Task
from pretrain.storage.text import read_json


def set_up_task(
    objective: Objective, data: DataConfig, config: transformers.PreTrainedConfig, start: StartingPoint
) -> None:
    """A run that takes over an optimizer keeps its checkpoint's classes, however the labels would be read today."""
    names = [unicodedata.normalize("NFC", str(name)) for name in data.class_names or ()]
    if names and objective.needs.label_kind not in ("class", "classes", "tags"):
        raise UserError(f"data.class_names is set, but {objective.config.name} has no classes.", "Leave it out.")
    if len(set(names)) < len(names):
        raise UserError("data.class_names has a name twice.", "List each class once.")
    if not isinstance(objective, Task):
        return
    objective.class_names, fields = names, config.to_dict()
    if start.folder:  # `config` may be a preset's, which knows nothing of the checkpoint's head
        stored = read_json(start.folder / "config.json", "Copy the checkpoint again.")
        fields = {"id2label": {0: "LABEL_0", 1: "LABEL_1"}} | stored  # transformers does not write its default
    objective.inherit(fields)
    is_same_task = start.state and start.state.recorded("objective.name") == objective.config.name
    if is_same_task and start.restore != "weights":
        objective.adopt_labels()
        if names and names != list(objective.classes):
            raise UserError("data.class_names is not the list of the checkpoint's classes.", "Undo that change.")
