"""Taking over a checkpoint's weights, optimizer and progress."""

import itertools
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from pretrain.build.earlier_run import progress_in_epochs_of
from pretrain.build.phase_models import HandedOn
from pretrain.build.phases import PhaseInputs
from pretrain.build.word_masking import refuse_text_without_words
from pretrain.checkpoints.format import Checkpoint
from pretrain.checkpoints.state import RunState
from pretrain.config.durations import Progress
from pretrain.config.phases import LENGTH, may_change
from pretrain.distributed import Ranks
from pretrain.engine.engine import Engine
from pretrain.engine.state import TensorSource
from pretrain.errors import UserError
from pretrain.runs.folder import RunFolder
from pretrain.runs.trained_with import changes, last_trained_with, trained_with
from pretrain.storage.cache import Cache
from pretrain.training.state import Result, Run, TrainerState

log = logging.getLogger(__name__)


def earlier_result(run: Run) -> Result | None:
    """That of a run which has finished already."""
    finished, location = run.start.finished, run.folder.location
    examples = len(run.data.train_examples)
    if run.start.restore == "resume" and run.start.state:
        progress = progress_in_epochs_of(examples, run.start.state)
        with run.ranks.together():
            if run.ranks.is_main and run.is_over(progress):
                _refuse_other_settings(run, run.start.state, progress)
    if finished and run.phase.is_last and run.is_over(progress_in_epochs_of(examples, finished)):
        log.info("This run has finished, at step %d. Its model is in %s/model", finished.progress.steps, location)
        return Result.of(run.folder, finished.progress, finished.eval_loss, finished=True)
    if run.start.restore == "resume" and not run.start.checkpoint:
        raise UserError(
            f"output: {location} holds a finished run, but no checkpoint to resume from.",
            f"Choose another output, with model.name: {location}/model.",
        )
    return None


def refuse_unusable_data(run: Run) -> None:
    """A run that exists must resume, so only what has not trained yet is refused."""
    for one, data in zip(run.plan.phases, run.plan.separate, strict=True):
        if one.has_started and run.start.restore == "resume":
            continue
        experiment, inputs = one.experiment, one.inputs
        with run.ranks.together(), one.phase.naming_errors():
            refuse_text_without_words(experiment.objective, inputs.tokenizer, data.sources)
            if inputs.files.options.has_targets and not inputs.objective.needs.column:
                problem = f"data.target_column is set, but {experiment.objective.name} does not train on a second text."
                raise UserError(problem, "Leave it out, or set objective.name to mt or prefixlm.")
            if run.chooses_best and not data.eval_sets:
                problem = "data.train has too few different records to split off any for validation."
                raise UserError(problem, "Give it more, or set data.eval.")
            if experiment.checkpoint.keep_best and not data.eval_sets:
                problem = "checkpoint.keep_best is set, but there is no validation text."
                raise UserError(problem, "Name some in data.eval.")


def refuse_edited_phases(phases: Sequence[PhaseInputs], folder: RunFolder, ranks: Ranks) -> None:
    """Those that have ended, and that another follows. The identity compares their data."""
    with ranks.together():
        for one, following in itertools.pairwise(phases) if ranks.is_main else ():
            if not (one.has_started and (state := one.start.state)):
                break
            was_over = state.phase.is_over if state.phase else bool(one.start.finished)
            if not (following.has_started or (was_over and one.start.restore == "resume")):
                break
            experiment = one.experiment
            now = trained_with(experiment, one.settings.engine, {}, chooses_best=False)
            before = last_trained_with(folder, state)
            if all(before.get(key) is None for key in LENGTH):
                before = before | {"epochs": 1}
            ends_there = experiment.steps == state.progress.in_phase.steps
            found = changes(before, now, Cache(experiment.data.cache))
            if lines := _lines(one for one in found if may_change(one[0]) and one[0] not in LENGTH * ends_there):
                raise UserError(
                    "\n".join([f"Phase {one.phase.name} has ended, and was not trained with these values:", *lines]),
                    "Undo that. To change a key only for a later phase, set it in that phase.",
                )


def _refuse_other_settings(run: Run, state: RunState, progress: Progress) -> None:
    """No step is left, so the model would pass for one that was trained with them."""
    if not run.phase.is_last and (state.phase.is_over if state.phase else run.start.finished):
        return  # `refuse_edited_phases` has compared it
    length = run.timeline.intervals.length
    may_end_here = not run.folder.marker().finished or length.elapsed(progress.in_phase) == length.amount
    found = changes(last_trained_with(run.folder, state), run.trained_with, Cache(run.experiment.data.cache))
    if lines := _lines(one for one in found if one[0] not in LENGTH * may_end_here):
        heading = f"The run in {run.folder.location} is at its end, and its model was not trained with these values:"
        remedy = "add a phase" if run.phase.name else "lengthen the run"
        raise UserError("\n".join([heading, *lines]), f"Choose another output. Or, to train on, {remedy}.")


def _lines(found: Iterable[tuple[str, Any, Any]]) -> list[str]:
    return [f"  {key} was {old} and is now {new}" for key, old, new in found][:6]


def state_to_export(run: Run, engine: Engine, state: TrainerState) -> RunState:
    """If the best step is to be exported, this also gives the engine that step's weights."""
    last = state.stored(run, engine)
    # A compressing run has its narrow model only at the end.
    if not run.chooses_best or run.experiment.compress.width or state.best_step in (None, state.progress.steps):
        return last
    best = run.folder.history.open(state.best_step or 0, run.ranks)
    engine.state.load_weights(best)
    log.info("Step %d had the best score, and is exported", state.best_step)
    return replace(last, eval_loss=best.state.eval_loss, ranking=last.ranking | {"exported_step": state.best_step})


def restore_state(run: Run, engine: Engine, state: TrainerState) -> None:
    """The model already has the weights of a checkpoint from which only they, or the optimizer too, are taken."""
    checkpoint, restore, length = run.start.checkpoint, run.start.restore, run.timeline.intervals.length
    if checkpoint and restore == "optimizer":
        _load_optimizer(checkpoint, checkpoint.state, engine)
    if not checkpoint or restore in ("weights", "optimizer"):
        return
    load_checkpoint(checkpoint, run, engine, state)
    if run.start.begins_phase:
        return
    step, own = state.progress.steps, state.progress.in_phase
    if restore == "resume":
        state.saved_step = step
        if length.unit != "tokens" and length.elapsed(own) > length.amount:
            what = f"Phase {run.phase.name}" if run.phase.name else "This run"
            raise UserError(
                f"{what} is at step {own.steps}, which is beyond a length of {length}.",
                f"To end it where it is, set steps: {own.steps}.",
            )
    elif run.phase.is_last and run.is_over(state.progress):
        raise UserError(
            f"start.checkpoint is at step {step}, so a run of {length} is over.",
            "A branch's length counts from the start of the first run: raise it.",
        )
    else:
        state.forget_best()
    log.info("Resuming from step %d", step)
    planned, lr = checkpoint.state.next_lr, run.learning_rate(state.progress, state.skipped_steps)
    if not math.isclose(planned, lr, rel_tol=1e-6):
        log.warning("The learning rate jumps from %.3g to %.3g: the run's length or schedule changed", planned, lr)


def load_checkpoint(checkpoint: Checkpoint, run: Run, engine: Engine, state: TrainerState) -> None:
    """One of this phase, or the last one of the phase before it."""
    stored, new = checkpoint.state, run.new_weights
    tensors = HandedOn(new) if new and new.step == stored.progress.steps else checkpoint
    engine.state.load_weights(tensors)
    run.model.transform.restore(checkpoint, stored.progress.steps)
    _load_optimizer(tensors, stored, engine)
    state.load(stored)
    if tensors is checkpoint:
        state.progress = progress_in_epochs_of(len(run.data.train_examples), stored)
    else:
        state.progress = run.ended[-1].progress
        state.begin_phase()


def _load_optimizer(tensors: TensorSource, stored: RunState, engine: Engine) -> None:
    engine.state.load_optimizer(tensors, stored.updates)
    engine.updates = stored.updates
    engine.loss_scale.restore(stored.loss_scale)
