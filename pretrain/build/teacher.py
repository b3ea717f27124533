"""Finding the teacher of a distillation, and checking that the student can learn from it."""

from pretrain.build.starting_point import is_architecture
from pretrain.checkpoints.locating import find_model
from pretrain.config.experiment import Experiment
from pretrain.conversion.caching import as_transformers_folder
from pretrain.errors import UserError
from pretrain.models.building import ModelSource, max_positions
from pretrain.models.layers import with_depth
from pretrain.models.teacher import TeacherSource, naming_teacher
from pretrain.objectives.base import Objective
from pretrain.storage.cache import Cache
from pretrain.storage.remote import stage
from pretrain.tokenization.tokenizer import load_tokenizer


def teacher_folder(experiment: Experiment) -> str:
    """Or its hub id. A checkpoint, or a model in another format, is converted into the cache."""
    name, cache = str(experiment.teacher.name), Cache(experiment.data.cache)
    with naming_teacher():
        if is_architecture(name):
            raise UserError(f"{name} is an architecture without weights.", "Name a hub id, a folder or a run.")
        return as_transformers_folder(stage(find_model(name), "teacher.name", cache), Experiment(), cache)


def find_teacher(experiment: Experiment, objective: type[Objective]) -> TeacherSource:
    name, layer = teacher_folder(experiment), experiment.teacher.layer
    with naming_teacher():
        source = ModelSource.find(name)
        source.check({})
        config = source.config({}, None)
        model_class = objective.head_class.model_class(config)
    if layer is not None and layer >= config.num_hidden_layers:
        problem = f"teacher.layer is {layer}, but the teacher has {config.num_hidden_layers} layers."
        raise UserError(problem, "They count from 0.")
    return TeacherSource(
        source, model_class, config if layer is None else source.config(with_depth(config, layer + 1), None)
    )


def check_teaches(teacher: TeacherSource, student_pieces: dict[str, int], max_length: int) -> None:
    """The teacher reads the student's token ids."""
    name = teacher.source.name
    if load_tokenizer(name, key="teacher.name").get_vocab() != student_pieces:
        raise UserError(
            f"The student's tokenizer has other tokens than that of the teacher, {name}.",
            "Name the teacher in tokenizer.name. For a student with trained weights, also set tokenizer.replace.",
        )
    if (positions := max_positions(teacher.without_storage())) and max_length > positions:
        raise UserError(f"data.max_length is {max_length:,}, but the teacher has {positions:,} positions.", "Lower it.")
