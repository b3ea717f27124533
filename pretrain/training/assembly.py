"""Putting the loop's parts together."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing

from pretrain.checkpoints.saving import Saver
from pretrain.engine.engine import Engine
from pretrain.engine.release import empty_device_cache
from pretrain.engine.schedules import make_schedule
from pretrain.engine.settings import DTYPE_NAMES
from pretrain.objectives.scoring import Scorer
from pretrain.training.batches import StepBatches
from pretrain.training.callbacks import Callback
from pretrain.training.console import Console
from pretrain.training.evaluation import Evaluator
from pretrain.training.guard import Guard
from pretrain.training.loop import Loop
from pretrain.training.metrics import MetricsFiles
from pretrain.training.probe import probe_accuracy
from pretrain.training.reporting import Reporter
from pretrain.training.setting_up import Setup
from pretrain.training.sizing import choose_division
from pretrain.training.stopping import StopRequests
from pretrain.training.summary import summarise
from pretrain.training.timing import Timing

log = logging.getLogger(__name__)


def assemble(
    setup: Setup, saver: Saver, console: Console, callbacks: Sequence[Callback], started: float, resources: ExitStack
) -> Loop:
    experiment, ranks, settings, order = setup.experiment, setup.ranks, setup.settings, setup.data.order
    timetable = setup.timetable
    model, objective, examples = setup.model, setup.inputs.objective, setup.data.train_examples
    resources.callback(empty_device_cache, ranks.device)  # once the engine has closed
    scorer = Scorer(model, objective)
    division = choose_division(scorer, setup.data, experiment, settings, ranks)
    steps = timetable.expected_steps(experiment.batch, setup.data.mean_length)
    log.info("%s", summarise(setup, division, steps))
    held_out, probe = setup.data.eval_sets, setup.data.probe
    if timetable.evaluate.amount and not held_out:
        log.warning("No text is held out, so there will be no %s", "held-out loss" if probe else "evaluation")
    engine = resources.enter_context(closing(Engine(scorer, settings, experiment.optimizer, ranks)))
    batches = StepBatches(examples, order, experiment.batch, timetable, division)
    files = MetricsFiles(setup.folder.path) if ranks.is_main else None
    evaluator, has_accuracy = Evaluator(engine, model, division), objective.label_kind != "number"

    def evaluate() -> dict[str, float]:
        probed = {"probe_accuracy": probe_accuracy(evaluator, probe)} if probe else {}
        return evaluator.line(held_out) | probed

    return Loop(
        experiment=experiment,
        identity=setup.identity,
        ranks=ranks,
        engine=engine,
        wrapper=setup.wrapper,
        schedule=make_schedule(experiment, settings.json_file, timetable.length, steps),
        timetable=timetable,
        batches=resources.enter_context(closing(batches)),
        evaluate=evaluate if timetable.evaluate.amount and (held_out or probe) else None,
        evaluates_first=not evaluator.task,  # whose head is new
        guard=Guard(experiment.guard, DTYPE_NAMES[settings.dtype]),
        reporter=Reporter(files, console, callbacks if ranks.is_main else (), timetable.length, order, has_accuracy),
        timing=Timing(setup.folder.path, experiment.profile if ranks.is_main else 0),
        history=setup.folder.history,
        saver=saver,
        stop_requests=StopRequests(started + timetable.time_limit.amount if timetable.time_limit.amount else None),
    )
