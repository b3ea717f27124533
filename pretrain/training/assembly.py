"""Putting the loop's parts together."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing

from pretrain.build.batches import StepBatches
from pretrain.build.micro_batch_size import choose_division
from pretrain.build.setup import Setup
from pretrain.checkpoints.saving import CheckpointWriter
from pretrain.engine.engine import Engine
from pretrain.engine.memory.release import empty_device_cache
from pretrain.engine.schedules import make_schedule
from pretrain.engine.settings import DTYPE_NAMES
from pretrain.evaluation.evaluator import Evaluator
from pretrain.evaluation.probe import probe_accuracy
from pretrain.metrics.console import Console
from pretrain.metrics.files import MetricsFiles
from pretrain.objectives.scoring import ModelWithLoss
from pretrain.training.callbacks import Callback
from pretrain.training.guard import DivergenceGuard
from pretrain.training.loop import Loop
from pretrain.training.reporting import Reporter
from pretrain.training.stopping import StopRequests
from pretrain.training.summary import summarise
from pretrain.training.timing import Timing

log = logging.getLogger(__name__)


def assemble(
    setup: Setup,
    saver: CheckpointWriter,
    console: Console,
    callbacks: Sequence[Callback],
    started: float,
    resources: ExitStack,
) -> Loop:
    experiment, ranks, settings, order = setup.experiment, setup.ranks, setup.settings, setup.data.order
    intervals = setup.intervals
    model, objective, examples = setup.model, setup.inputs.objective, setup.data.train_examples
    resources.callback(empty_device_cache, ranks.device)  # once the engine has closed
    scorer = ModelWithLoss(model, objective)
    splitter = choose_division(scorer, setup.data, experiment, settings, ranks)
    steps = intervals.expected_steps(experiment.batch, setup.data.mean_length)
    log.info("%s", summarise(setup, splitter, steps))
    held_out, probe = setup.data.eval_sets, setup.data.probe
    if intervals.evaluate.amount and not held_out:
        log.warning("No text is held out, so there will be no %s", "held-out loss" if probe else "evaluation")
    engine = resources.enter_context(closing(Engine(scorer, settings, experiment.optimizer, ranks)))
    batches = StepBatches(examples, order, experiment.batch, intervals, splitter)
    files = MetricsFiles(setup.folder.path) if ranks.is_main else None
    evaluator, has_accuracy = Evaluator(engine, model, splitter), objective.label_kind != "number"

    def evaluate() -> dict[str, float]:
        probed = {"probe_accuracy": probe_accuracy(evaluator, probe)} if probe else {}
        return evaluator.line(held_out) | probed

    return Loop(
        experiment=experiment,
        identity=setup.identity,
        ranks=ranks,
        engine=engine,
        wrapper=setup.wrapper,
        schedule=make_schedule(experiment, settings.json_file, intervals.length, steps),
        intervals=intervals,
        batches=resources.enter_context(closing(batches)),
        evaluate=evaluate if intervals.evaluate.amount and (held_out or probe) else None,
        evaluates_first=not evaluator.task,  # whose head is new
        guard=DivergenceGuard(experiment.guard, DTYPE_NAMES[settings.dtype]),
        reporter=Reporter(files, console, callbacks if ranks.is_main else (), intervals.length, order, has_accuracy),
        timing=Timing(setup.folder.path, experiment.profile if ranks.is_main else 0),
        history=setup.folder.history,
        saver=saver,
        stop_requests=StopRequests(started + intervals.time_limit.amount if intervals.time_limit.amount else None),
    )
