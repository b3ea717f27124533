"""Scoring a run, a checkpoint or any stock model on held-out text."""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing

from pretrain import distributed
from pretrain.build.batches import BatchSplitter
from pretrain.build.identity import is_same_split
from pretrain.build.inputs import Inputs
from pretrain.build.packing import pack
from pretrain.build.starting_point import StartingPoint, is_recipe
from pretrain.checkpoints.format import RunState
from pretrain.config.experiment import Experiment, StartConfig, TokenizerConfig
from pretrain.config.parsing import checked_copy
from pretrain.config.validation import validate
from pretrain.data.files import DataFile
from pretrain.data.readers import format_of, read_passages
from pretrain.data.readers.base import Reading, ReadOptions
from pretrain.data.store.source import is_store
from pretrain.distributed import Ranks
from pretrain.distributed.timeouts import hang_seconds
from pretrain.distributed.watchdog import watched
from pretrain.engine.engine import Engine
from pretrain.engine.memory.estimates import ModelState, explained_exhaustion, fitting_tokens, keep_freed_memory
from pretrain.engine.memory.release import empty_device_cache
from pretrain.engine.settings import EngineSettings
from pretrain.errors import UserError
from pretrain.evaluation.evaluator import Evaluator
from pretrain.evaluation.likelihood import Likelihood
from pretrain.evaluation.trained_model import newest_weights, own_objective, run_state, trained_model
from pretrain.metrics.console import Console
from pretrain.objectives.examples import Examples
from pretrain.objectives.scoring import ModelWithLoss
from pretrain.objectives.task import Task
from pretrain.runs.mount_checks import check_cache_mount
from pretrain.storage.cache import Cache

log = logging.getLogger(__name__)


def evaluate(experiment: Experiment, sample_bytes: int, finds_objective: bool = False) -> dict[str, dict[str, float]]:
    """The figures of `model.name` for each held-out set. A lone set without a name is under "". Every rank calls this.

    With `finds_objective`, the model's own head decides `objective.name`.
    """
    experiment = checked_copy(experiment)
    # An experiment file may say how the model began. Now it is scored as it is.
    experiment.data.probe, experiment.start = None, StartConfig()
    if experiment.tokenizer.add_words or experiment.tokenizer.learn_words:
        experiment.tokenizer = TokenizerConfig(target=experiment.tokenizer.target)
    validate(experiment)
    hang_timeout = hang_seconds(experiment.hang_timeout)
    ranks = distributed.join(experiment.device, hang_timeout)
    if ranks.device.type == "cpu":
        keep_freed_memory()
    with Console(sys.stderr, ranks.is_main) as console, ExitStack() as resources:
        resources.callback(empty_device_cache, ranks.device)
        with watched(ranks, hang_timeout, console.write_to_file), explained_exhaustion():
            return _evaluate(experiment, ranks, sample_bytes, finds_objective)


def _evaluate(
    experiment: Experiment, ranks: Ranks, sample_bytes: int, finds_objective: bool
) -> dict[str, dict[str, float]]:
    name, data = str(experiment.model.name), experiment.data
    check_cache_mount(data.cache, ranks)
    with ranks.together():
        if is_recipe(name):
            raise UserError(f"{name} is a shape without weights.", "Name a run, a checkpoint, a folder or a hub id.")
        if not (data.eval or data.train):
            raise UserError("There is no text to score.", "Name it, as in `--data.eval held_out.txt`.")
        experiment.model.name = newest_weights(name)
        experiment.deepspeed = "zero0_fp32" if experiment.deepspeed is None else experiment.deepspeed
        settings = EngineSettings.resolve(experiment, ranks)
    origin = StartingPoint.of_new_run(experiment, ranks)
    with ranks.together():
        if finds_objective:
            experiment.objective.name = own_objective(origin)
        inputs = Inputs(experiment, origin.model_name, origin.folder, trains=not data.eval)
        objective = inputs.objective
        if isinstance(objective, Task):
            objective.adopt_labels(inputs.config)
        stock = trained_model(origin, inputs, experiment)
        model = pack(stock, objective, experiment.model.attention, ranks.device, settings.dtype)
        sets = _held_out(inputs, ranks, run_state(origin))
    sizes = {f"the number of examples in data.eval {label}".strip(): len(one) for label, one in sets.items()}
    ranks.require_same(sizes, "Give every host the same data.")
    scorer = ModelWithLoss(model, objective)
    state = ModelState.of(scorer, experiment.optimizer, settings, ranks)
    tokens = experiment.batch.micro_tokens or fitting_tokens(scorer, state, data.max_length)
    figures = {}
    with closing(Engine(scorer, settings, experiment.optimizer, ranks)) as engine:
        evaluator = Evaluator(engine, model, BatchSplitter(ranks, objective, tokens, None, model.is_packed))
        likelihood = Likelihood(evaluator, inputs, sample_bytes)
        for label, examples in sets.items():
            log.info("Scoring %s sequences%s", f"{len(examples):,}", f" of {label}" * bool(label))
            outcome = evaluator.outcome(examples)
            if not any(outcome.scores.counts):
                raise UserError(f"The held-out text {label}".strip() + " has nothing to predict.", "Give other text.")
            figures[label] = evaluator.figures(outcome) | {"predictions": int(outcome.scores.counts[0])}
            if sample_bytes and objective.terms[0] == "mlm" and not objective.carried:
                texts = _real_text(inputs.eval_files.get(label, []), inputs.options, Cache(data.cache))
                figures[label] |= likelihood.of_text(texts) if texts else likelihood.of_examples(examples)
    return figures


def _held_out(inputs: Inputs, ranks: Ranks, trained: RunState | None) -> Mapping[str, Examples]:
    if inputs.eval_files:
        return inputs.read_held_out(ranks.rank, ranks.size)
    classes, remedy = inputs.objective.classes, "Name the text to score, as in `--data.eval held_out.txt`."
    data = inputs.read_data(ranks.rank, ranks.size)
    if inputs.objective.classes != classes:
        raise UserError("data.train has other classes than the model.", remedy)
    if not data.eval_sets:
        raise UserError("The run held no text out.", remedy)
    if trained and not is_same_split(trained.identity, data):
        raise UserError(
            "data.train or data.holdout is not as it was in the run, so the model may have seen the held-out part.",
            remedy,
        )
    return data.eval_sets


def _real_text(files: Sequence[DataFile], options: ReadOptions, cache: Cache) -> Iterator[str] | None:
    """None if any of the files is tokenized already."""
    readings = [Reading(file.local(cache), options, str(file)) for file in files if not is_store(file)]
    if not files or len(readings) < len(files) or not all(format_of(reading).passages for reading in readings):
        return None
    return (passage.text for reading in readings for passage in read_passages(reading))
