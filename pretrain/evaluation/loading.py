"""Loading a trained model as it is, and running it without training. Every rank calls these."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from pretrain.build.engine import start_engine
from pretrain.build.given_model import refuse_other_class
from pretrain.build.inputs import Inputs, resolve_inputs
from pretrain.build.job import check_experiment, join_job
from pretrain.build.packing import pack
from pretrain.build.settings import Settings, resolve
from pretrain.build.splitting import BatchSplitter
from pretrain.build.starting_point import StartingPoint, find_start, is_architecture
from pretrain.checkpoints.finding import explaining_removal
from pretrain.checkpoints.locating import run_of
from pretrain.config.experiment import Experiment, StartConfig, TokenizerConfig
from pretrain.config.phases import phases_of
from pretrain.distributed import Ranks
from pretrain.engine.memory.estimates import ModelState, fitting_tokens
from pretrain.errors import UserError
from pretrain.evaluation.evaluator import Evaluator
from pretrain.evaluation.trained_model import load_trained_model, newest_weights
from pretrain.models.given import GivenModel
from pretrain.models.packed import PackedModel
from pretrain.objectives.scoring import ModelWithLoss
from pretrain.objectives.task import Task
from pretrain.runs.single_texts import read_single_texts

SHORT_LENGTH = 8
"""As `data.max_length` where no text is cut to that, it fits every model."""


@dataclass(frozen=True)
class Loaded:
    settings: Settings
    inputs: Inputs
    packed: PackedModel


@contextmanager
def finding_weights(experiment: Experiment) -> Iterator[tuple[Experiment, StartingPoint, Ranks]]:
    """Joins the job. The experiment that it gives is a copy, of the last phase if there are any."""
    experiment = phases_of(check_experiment(_without_training_settings(experiment)))[-1].experiment
    with (
        explaining_removal(experiment.model.name),
        join_job(experiment.device, experiment.hang_timeout, sys.stderr) as job,
    ):
        with job.ranks.together():
            if is_architecture(name := str(experiment.model.name)):
                remedy = "Name a run, a checkpoint, a folder or a hub id."
                raise UserError(f"{name} is an architecture without weights.", remedy)
            experiment.model.name = newest_weights(name)
            if (run := run_of(experiment.model.name)) and read_single_texts(run):
                experiment.data.target_column = experiment.data.target_column or "none"
        yield experiment, find_start(experiment, job.ranks), job.ranks


def load(
    experiment: Experiment, start: StartingPoint, ranks: Ranks, given: GivenModel | None, reads_train: bool = False
) -> Loaded:
    """`objective.name` must be known by now."""
    with ranks.together():
        settings = resolve(experiment, ranks)
    inputs = resolve_inputs(experiment, start, ranks, trains=reads_train, given=given)
    objective, model = inputs.objective, experiment.model
    with ranks.together():
        refuse_other_class(inputs.source, start, given, "evaluate")
        if isinstance(objective, Task):
            objective.adopt_labels()
        stock = load_trained_model(experiment, start, inputs)
        packed = pack(stock, objective, model.attention, ranks.device, settings.engine.dtype, model.optimized)
    return Loaded(settings, inputs, packed)


@contextmanager
def start_evaluator(loaded: Loaded, ranks: Ranks) -> Iterator[Evaluator]:
    settings, objective, packed = loaded.settings, loaded.inputs.objective, loaded.packed
    model = ModelWithLoss(packed, objective)
    state = ModelState.of(model, settings.experiment.optimizer, settings.engine, ranks)
    tokens = settings.experiment.batch.micro_tokens or fitting_tokens(model, state, objective.max_length)
    with start_engine(model, settings, ranks) as engine:
        yield Evaluator(engine, packed, BatchSplitter(ranks, objective, tokens, None, packed.is_packed))


def _without_training_settings(experiment: Experiment) -> Experiment:
    """An experiment file may say how the model began. Now it is scored as it is."""
    tokenizer = experiment.tokenizer
    return replace(
        experiment,
        model=replace(experiment.model, layers=None),
        data=replace(
            experiment.data, probe=None, minimal_pairs=[], pairs_per_set=None, similarity=None, retrieval=None
        ),
        start=StartConfig(),
        tokenizer=TokenizerConfig(target=tokenizer.target) if tokenizer.changes_vocabulary else tokenizer,
        deepspeed="zero0_fp32" if experiment.deepspeed is None else experiment.deepspeed,
    )
