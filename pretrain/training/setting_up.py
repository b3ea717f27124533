"""All that comes before a phase's engine: for the first one, the checks and the data of every phase."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pretrain.build.data import Data, learn_classes
from pretrain.build.identity import check_compatibility
from pretrain.build.job import Job
from pretrain.build.micro_batch_size import choose_splitter
from pretrain.build.model import choose_transform, prepare_model
from pretrain.build.phase_models import NewWeights
from pretrain.build.phases import PhaseInputs, for_finding_start, load_phases, resolve_phases, states_by_phase
from pretrain.build.settings import Settings, agree_on_settings
from pretrain.build.starting_point import StartingPoint, resume_or_find_start
from pretrain.build.timeline import Timeline, final_learning_rate, plan_timeline
from pretrain.checkpoints.state import RunState
from pretrain.config.durations import Progress
from pretrain.config.experiment import Experiment
from pretrain.config.phases import Phase, phases_of
from pretrain.data.executors.choice import executor_for
from pretrain.distributed import Ranks
from pretrain.engine.memory.release import empty_device_cache
from pretrain.engine.model_transform import ModelTransform
from pretrain.models.given import GivenModel
from pretrain.runs.folder import RunFolder
from pretrain.runs.unset_keys import with_recorded_values
from pretrain.training.output import as_recorded
from pretrain.training.resuming import refuse_edited_phases
from pretrain.training.state import Run, TrainerState
from pretrain.training.stop_requests import StopRequests

_NOTICEABLE_RISE = 1.1

log = logging.getLogger(__name__)


def set_up(experiment: Experiment, job: Job, folder: RunFolder, started: float, given: GivenModel | None) -> Run:
    """The phase in which the run starts or resumes. The quick checks come first, and nothing is written."""
    ranks = job.ranks
    experiment = as_recorded(experiment, folder, ranks)
    phases = phases_of(experiment)
    ranks.require_same({"phases": [phase.name for phase in phases]}, "Give every host the same files and flags.")
    settings = [_agreed(phase, None, ranks) for phase in phases]
    start = resume_or_find_start(for_finding_start(phases, settings[0].experiment), folder, ranks, len(phases))
    states = states_by_phase(phases, start)
    for number, state in enumerate(states):
        settings[number] = _agreed(phases[number], state, ranks) if state.phase else settings[number]
    resolved, ended = resolve_phases(phases, settings, start, ranks, given), states[:-1]
    current = resolved[len(ended)]
    for one in resolved[: len(ended) + 1]:
        _identity(one, None, ranks, has_ended=one is not current)
    refuse_edited_phases(resolved, folder, ranks)
    transform = choose_transform(current.experiment, start, current.inputs, ranks)

    with executor_for(experiment.data, ranks) as executor:
        with current.phase.naming_errors():
            resolved[len(ended)] = current = replace(current, inputs=learn_classes(current.inputs, ranks, executor))
            model = prepare_model(current.settings, start, current.inputs, transform, ranks)
        plan = load_phases(resolved, ranks, executor)
        forecast = plan.data(ended, ranks, warns=True)
    identities = [
        _identity(one, data, ranks, has_ended=one.phase.number < len(ended))
        for one, data in zip(plan.phases, forecast, strict=True)
    ]
    data = forecast[len(ended)]
    timeline, *_ = _timelines(plan.phases[len(ended) :], forecast[len(ended) :], transform)
    limit = timeline.intervals.time_limit.amount
    return Run(
        ranks=ranks,
        console=job.console,
        folder=folder,
        as_given=experiment,
        plan=plan,
        phase=current.phase,
        ended=ended,
        start=start,
        model=model,
        data=data,
        identity=identities[len(ended)],
        timeline=timeline,
        stop_requests=StopRequests(started + limit if limit else None),
    )


def try_later_phases(run: Run) -> None:
    """Each with random weights. A kernel that refuses the model, or a lack of memory, must not wait until its turn."""
    later = slice(run.phase.number + 1, None)
    for one, data in zip(run.plan.phases[later], run.plan.separate[later], strict=True):
        inputs = replace(one.inputs, source=replace(one.inputs.source, is_trained=False))
        with one.phase.naming_errors():
            model = prepare_model(
                one.settings, StartingPoint(run.start.model_name), inputs, ModelTransform(), run.ranks
            )
            choose_splitter(model.with_loss, data, one.settings, run.ranks)
        inputs.objective.head.release()
        del model
        empty_device_cache(run.ranks.device)


def next_phase(run: Run, state: TrainerState) -> Run:
    """It starts from the checkpoint with which `run` has ended, just as it would after a kill."""
    ranks, one = run.ranks, run.plan.phases[run.phase.number + 1]
    checkpoint = run.folder.history.open(state.progress.steps, ranks)
    own = run.phase_state(state.progress)
    ended: Sequence[RunState] = [
        *run.ended,
        replace(checkpoint.state, progress=state.progress, identity=run.identity, data=run.data.record, phase=own),
    ]
    start = StartingPoint(
        run.start.model_name, "resume", checkpoint.path, checkpoint.state, checkpoint, begins_phase=True
    )
    model = prepare_model(one.settings, start, one.inputs, ModelTransform(), ranks)
    data = run.plan.data(ended, ranks)[one.phase.number]
    return replace(
        run,
        phase=one.phase,
        ended=ended,
        start=start,
        model=model,
        data=data,
        identity=_identity(one, data, ranks),
        timeline=plan_timeline(one.settings, data, model.transform, one.phase.name),
        new_weights=NewWeights(model.packed.stock, checkpoint),
    )


def _timelines(phases: Sequence[PhaseInputs], forecast: Sequence[Data], transform: ModelTransform) -> list[Timeline]:
    """A mistake in a later phase's schedule must show now, and so must a learning rate that it forgot to repeat."""
    timelines, before = [], None
    for one, data in zip(phases, forecast, strict=True):
        with one.phase.naming_errors():
            timelines.append(timeline := plan_timeline(one.settings, data, transform, one.phase.name))
        if before is not None and (first := timeline.schedule(Progress())) > _NOTICEABLE_RISE * before:
            log.warning(
                "The learning rate will rise from %.3g to %.3g at the first step of phase %s. If that is not meant, "
                "set optimizer.lr or schedule.warmup in that phase",
                *(before, first, one.phase.name),
            )
        before = None if one.phase.is_last else final_learning_rate(timeline, one.settings, data)
    return timelines


def _agreed(phase: Phase, state: RunState | None, ranks: Ranks) -> Settings:
    """The unset keys of a phase that has trained get the values that it had."""
    with phase.naming_errors():
        with ranks.together():
            experiment = with_recorded_values(phase.experiment, state.phase.settings if state and state.phase else {})
        return agree_on_settings(experiment, ranks)


def _identity(one: PhaseInputs, data: Data | None, ranks: Ranks, has_ended: bool = False) -> dict[str, Any]:
    """Only the first phase is compared with another run's checkpoint. `check_succession` has compared the others."""
    start = one.start if one.has_started or not one.phase.number else replace(one.start, state=None)
    with one.phase.naming_errors():
        return check_compatibility(one.settings, start, one.inputs, data, ranks, compares_model=not has_ended)
