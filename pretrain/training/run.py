"""A run from its experiment to its exported model."""

import logging
import math
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from pretrain import distributed
from pretrain.build.export import model_files, save_generation_files
from pretrain.build.setup import Setup
from pretrain.checkpoints.format import RunState
from pretrain.checkpoints.saving import CheckpointWriter
from pretrain.config.experiment import Experiment
from pretrain.config.parsing import checked_copy
from pretrain.config.validation import validate
from pretrain.distributed.gpus import warn_of_idle_gpus
from pretrain.distributed.timeouts import hang_seconds
from pretrain.distributed.watchdog import watched
from pretrain.engine.memory.estimates import explained_exhaustion, keep_freed_memory
from pretrain.errors import PretrainError, UserError, brief
from pretrain.metrics.console import Console
from pretrain.metrics.trackers import Trackers, require_libraries
from pretrain.models.exporting import write_model
from pretrain.runs.folder import RunFolder
from pretrain.runs.remote_folder import RemoteRunFolder
from pretrain.runs.settings import record_settings
from pretrain.runs.starts import gather_hardware, record_start
from pretrain.storage.atomic import atomic
from pretrain.storage.cache import Cache
from pretrain.storage.remote import is_url
from pretrain.training.assembly import assemble
from pretrain.training.callbacks import Callback, Result
from pretrain.training.loop import Loop

log = logging.getLogger(__name__)


def train(experiment: Experiment, callbacks: Sequence[Callback] = ()) -> Result:
    """Run an experiment, or resume it if its output holds a checkpoint. Under a launcher, every rank calls this."""
    started = time.time()
    experiment = checked_copy(experiment)
    validate(experiment)
    if experiment.output is None:
        raise UserError("output is not set.", "Name the run's folder, as in `--output runs/first`.")
    hang_timeout = hang_seconds(experiment.hang_timeout)
    ranks = distributed.join(experiment.device, hang_timeout)
    if ranks.device.type == "cpu":
        keep_freed_memory()
    with Console(sys.stdout, ranks.is_main) as console, ExitStack() as resources:
        warn_of_idle_gpus(ranks)
        try:
            with watched(ranks, hang_timeout, console.write_to_file), explained_exhaustion():
                with ranks.together():
                    folder = _folder_at(experiment.output, Cache(experiment.data.cache))
                    if ranks.is_main:
                        require_libraries(experiment.tracking)
                resources.callback(folder.release)
                return _train(Setup(experiment, ranks, folder), console, callbacks, started, resources)
        except Exception as error:
            # Not its repr, which for a decoding error holds all of the text.
            cause = error if isinstance(error, PretrainError) else f"{type(error).__name__}: {brief(error)}"
            console.write_to_file(f"Error: {cause}")
            raise


def _folder_at(output: str, cache: Cache) -> RunFolder:
    return RemoteRunFolder(output, cache) if is_url(output) else RunFolder(Path(output).expanduser())


def _train(
    setup: Setup, console: Console, callbacks: Sequence[Callback], started: float, resources: ExitStack
) -> Result:
    folder, finished = setup.folder, setup.finished
    if finished and setup.intervals.length.is_over(finished.progress):
        log.info(
            "This run has finished, at step %d. Its model is in %s/model", finished.progress.steps, folder.location
        )
        return _result(folder, finished, finished=True)
    if setup.origin.purpose == "resume" and not setup.origin.checkpoint:
        raise UserError(
            f"output: {folder.location} holds a finished run, but no checkpoint to go on from.",
            f"Choose another output, with model.name: {folder.location}/model.",
        )
    setup.ranks.heartbeat.is_watched = True  # the long, uneven work is done, and the devices are about to communicate
    extras = model_files(setup.inputs, setup.model.stock, setup.untrained)
    saver = CheckpointWriter(folder.history, setup.experiment.checkpoint, extras, setup.ranks)
    trackers, hardware = resources.enter_context(Trackers(setup.experiment.tracking)), gather_hardware(setup.ranks)
    callbacks = [trackers, *callbacks]  # type: ignore[list-item]
    loop = assemble(setup, resources.enter_context(closing(saver)), console, callbacks, started, resources)
    _restore(setup, loop)
    with loop.stop_requests.listening():
        with setup.ranks.together():
            if setup.ranks.is_main:
                folder.claim()
                console.copy_to(folder.log)
                folder.history.clear_after(loop.progress.steps)
                record_settings(folder, setup.experiment, setup.settings)
                trackers.open(folder, record_start(folder.path, loop.progress.steps, hardware, setup.ranks))
        folder.check_shared(setup.ranks)
        with loop.timing.tracing():
            reason = loop.run()
        console.hide_progress()
        if reason:
            log.info("Stopped at step %d by %s. The same command goes on from there.", loop.progress.steps, reason)
        else:
            _export(setup, loop)
        setup.ranks.heartbeat.is_watched = False
        with setup.ranks.together():  # a launcher may end all ranks when the first one exits
            trackers.close("stopped" if reason else "finished")
            folder.release()
    return _result(folder, loop.state(), finished=not reason)


def _restore(setup: Setup, loop: Loop) -> None:
    checkpoint, purpose = setup.origin.checkpoint, setup.origin.purpose
    if not checkpoint or purpose == "weights":
        return
    if purpose == "optimizer":
        loop.restore_optimizer(checkpoint)
        return
    loop.restore(checkpoint)
    if purpose == "resume":
        loop.saved_step, length = loop.progress.steps, setup.intervals.length
        if length.unit != "tokens" and length.elapsed(loop.progress) > length.amount:
            raise UserError(
                f"This run is at step {loop.progress.steps}, which is beyond a length of {length}.",
                f"To end it where it is, set steps: {loop.progress.steps}.",
            )
    elif setup.intervals.length.is_over(loop.progress):
        raise UserError(
            f"start.checkpoint is at step {loop.progress.steps}, so a run of {setup.intervals.length} is over.",
            "A branch's length counts from the start of the first run: raise it.",
        )
    else:
        loop.best_eval_loss = None
    log.info("Resuming from step %d", loop.progress.steps)
    planned, rate = checkpoint.state.next_lr, loop.schedule(loop.progress)
    if not math.isclose(planned, rate, rel_tol=1e-6):
        log.warning("The learning rate jumps from %.3g to %.3g: the run's length or schedule changed", planned, rate)


def _export(setup: Setup, loop: Loop) -> None:
    weights, inputs, folder = loop.engine.state.gather_weights(), setup.inputs, setup.folder
    setup.ranks.heartbeat.is_watched = False  # an upload may take long
    with setup.ranks.together():
        if setup.ranks.is_main:
            folder.check_owner()
            with atomic(folder.model) as draft:
                draft.mkdir()
                weights |= setup.untrained
                inputs.objective.export_extras(draft, weights, inputs.tokenizer)
                config, weights = setup.wrapper.unwrap(inputs.config, weights)
                write_model(draft, inputs.model_class, config, weights, inputs.tokenizer)
                save_generation_files(inputs, setup.model.stock, draft)
            folder.mark_finished(loop.state())
    folder.check_shared(setup.ranks)  # any rank's caller may load the model next
    log.info("Finished at step %d. The model is in %s/model", loop.progress.steps, folder.location)


def _result(folder: RunFolder, state: RunState, finished: bool) -> Result:
    step, tokens = state.progress.steps, state.progress.tokens
    return Result(output=folder.path, finished=finished, step=step, tokens=tokens, eval_loss=state.eval_loss)
