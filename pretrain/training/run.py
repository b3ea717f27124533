"""A run from its experiment to its exported model."""

import logging
import math
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from pretrain import distributed
from pretrain.checkpoints.format import RunState
from pretrain.checkpoints.saving import Saver
from pretrain.config import Experiment
from pretrain.durations import Progress
from pretrain.engine.engine import Engine
from pretrain.engine.memory import explained_exhaustion, fitting_tokens, keep_freed_memory
from pretrain.engine.schedules import make_schedule
from pretrain.engine.settings import DTYPE_NAMES, EngineSettings
from pretrain.errors import PretrainError, UserError
from pretrain.experiment_files import checked_copy
from pretrain.models.exporting import export_model
from pretrain.models.kernel_choice import choose_kernel
from pretrain.models.packed import PackedModel
from pretrain.objectives.scoring import Scorer
from pretrain.training.batches import Division, StepBatches, evaluation_batches
from pretrain.training.callbacks import Callback, Result
from pretrain.training.console import Console
from pretrain.training.guard import Guard
from pretrain.training.identity import check_identity, identify
from pretrain.training.inputs import Data, Inputs
from pretrain.training.loop import Loop
from pretrain.training.metrics import MetricsFiles
from pretrain.training.origin import Origin
from pretrain.training.record import model_files, record_settings
from pretrain.training.reporting import Reporter
from pretrain.training.run_folder import RunFolder
from pretrain.training.stopping import StopRequests
from pretrain.training.summary import summarise
from pretrain.training.timetable import Timetable
from pretrain.training.validation import validate

log = logging.getLogger(__name__)


def train(experiment: Experiment, callbacks: Sequence[Callback] = ()) -> Result:
    """Run an experiment, or resume it if its output holds a checkpoint. Under a launcher, every rank calls this."""
    started = time.time()
    experiment = checked_copy(experiment)
    validate(experiment)
    if experiment.output is None:
        raise UserError("output is not set.", "Name the run's folder, as in `--output runs/first`.")
    ranks = distributed.join(experiment.device)
    if ranks.device.type == "cpu":
        keep_freed_memory()
    with Console(sys.stdout, ranks.is_main) as console, ExitStack() as resources:
        try:
            with explained_exhaustion():
                return _Run(experiment, ranks, console, resources).train(callbacks, started)
        except Exception as error:
            console.write_to_file(f"Error: {error if isinstance(error, PretrainError) else repr(error)}")
            raise


class _Run:
    """The constructor checks and reads everything, quick things first, and leaves the output untouched."""

    def __init__(
        self, experiment: Experiment, ranks: distributed.Ranks, console: Console, resources: ExitStack
    ) -> None:
        self.experiment, self.ranks, self.console, self.resources = experiment, ranks, console, resources
        self.folder = RunFolder(Path(str(experiment.output)).expanduser())
        resources.callback(self.folder.release)
        with ranks.together():
            if ranks.is_main:
                self.folder.inspect()
            self.settings = EngineSettings.resolve(experiment, ranks)
            validate(experiment)  # again, with the JSON's values
            make_schedule(experiment, self.settings.json_file, Timetable.of(experiment, 1).length, 1)
        self.finished = ranks.gather(self.folder.finished_state() if ranks.is_main else None)[0]
        self.origin = origin = self._find_origin()
        with ranks.together():
            self.inputs = Inputs(experiment, origin.model_name, origin.folder)
            self._identify(None)
            self.model, self.weights_origin = self._make_model()
            self.data = self.inputs.read_data()
            self.identity = self._identify(self.data)
        self.timetable = Timetable.of(experiment, len(self.data.train_examples))
        if origin.model_name != str(origin.folder):
            experiment.model.name = origin.model_name

    def train(self, callbacks: Sequence[Callback], started: float) -> Result:
        if self.finished and self.timetable.length.is_over(self.finished.progress):
            log.info(
                "This run has finished, at step %d. Its model is in %s", self.finished.progress.steps, self.folder.model
            )
            return self._result(self.finished, finished=True)
        if self.origin.purpose == "resume" and not self.origin.checkpoint:
            raise UserError(
                f"output: {self.folder.path} holds a finished run, but no checkpoint to go on from.",
                f"Choose another output, with model.name: {self.folder.model}.",
            )
        loop = self._assemble(callbacks if self.ranks.is_main else (), started)
        self._restore(loop)
        with loop.stop_requests.listening():
            self._claim_folder(loop)
            reason = loop.run()
            self.console.hide_progress()
            if reason:
                log.info("Stopped at step %d by %s. The same command goes on from there.", loop.progress.steps, reason)
            else:
                self._export(loop)
        return self._result(loop.state(), finished=not reason)

    def _find_origin(self) -> Origin:
        if checkpoint := self.folder.history.newest_intact(self.ranks):
            return Origin.of_run(self.experiment, "resume", checkpoint.path, checkpoint.state, checkpoint)
        if self.finished:
            return Origin.of_run(self.experiment, "resume", self.folder.model, self.finished, None)
        return Origin.of_new_run(self.experiment, self.ranks)

    def _identify(self, data: Data | None) -> dict:
        identity = identify(self.experiment, self.inputs, data)
        if self.origin.state:
            check_identity(self.origin.state.identity, identity, str(self.origin.purpose), self.origin.folder)
        return identity

    def _make_model(self) -> tuple[PackedModel, str]:
        stock, weights_origin = self.origin.make_model(self.inputs, self.experiment.seed)
        config, settings = stock.config, self.settings
        head_size = config.hidden_size // config.num_attention_heads
        kernel = choose_kernel(self.experiment.model.attention, self.ranks.device, settings.dtype, head_size)
        model = PackedModel(stock, self.inputs.vocabulary, kernel)
        if settings.activation_checkpointing:
            if not stock.supports_gradient_checkpointing:
                raise UserError(f"{config.model_type} has no activation checkpointing.", "Turn it off.")
            stock.gradient_checkpointing_enable({"use_reentrant": False})
        return model, weights_origin

    def _assemble(self, callbacks: Sequence[Callback], started: float) -> Loop:
        experiment, ranks, settings, data, model = self.experiment, self.ranks, self.settings, self.data, self.model
        timetable, objective = self.timetable, self.inputs.objective
        micro_tokens = experiment.batch.micro_tokens or fitting_tokens(
            model, settings, ranks, experiment.data.max_length, experiment.objective.mask_rate
        )
        division = Division(ranks, objective, micro_tokens, settings.accumulation, model.is_packed)
        steps = timetable.expected_steps(
            experiment.batch, data.train_examples.tokens_per_epoch / len(data.train_examples)
        )
        log.info("%s", summarise(experiment, self.inputs, data, model, self.weights_origin, settings, division, steps))
        keep = self.resources.enter_context
        engine = keep(closing(Engine(Scorer(model, objective), settings, experiment.optimizer, ranks)))
        held_out = data.eval_examples if timetable.evaluate.amount else None
        if timetable.evaluate.amount and not held_out:
            log.warning("No text is held out, so there will be no evaluation")
        files = MetricsFiles(self.folder.path) if ranks.is_main else None
        return Loop(
            experiment=experiment,
            identity=self.identity,
            ranks=ranks,
            engine=engine,
            schedule=make_schedule(experiment, settings.json_file, timetable.length, steps),
            timetable=timetable,
            batches=keep(
                closing(StepBatches(data.train_examples, experiment.seed, experiment.batch, timetable, division))
            ),
            evaluate=(lambda: engine.evaluate(evaluation_batches(held_out, division))) if held_out else None,
            guard=Guard(experiment.guard, DTYPE_NAMES[settings.dtype]),
            reporter=Reporter(files, self.console, callbacks, timetable.length, len(data.train_examples)),
            history=self.folder.history,
            saver=keep(closing(Saver(self.folder.history, experiment.checkpoint, model_files(self.inputs), ranks))),
            stop_requests=StopRequests(started + timetable.time_limit.amount if timetable.time_limit.amount else None),
        )

    def _restore(self, loop: Loop) -> None:
        checkpoint, purpose = self.origin.checkpoint, self.origin.purpose
        if checkpoint and purpose == "optimizer":
            loop.restore_optimizer(checkpoint)
        elif checkpoint and purpose in ("resume", "everything"):
            loop.restore(checkpoint)
            if purpose == "resume":
                loop.saved_step = loop.progress.steps
            elif self.timetable.length.is_over(loop.progress):
                raise UserError(
                    f"start.checkpoint is at step {loop.progress.steps}, so a run of {self.timetable.length} is over.",
                    "A branch's length counts from the start of the first run: raise it.",
                )
            else:
                loop.best_eval_loss = None
            log.info("Resuming from step %d", loop.progress.steps)
            _report_jump(checkpoint.state.next_lr, loop.schedule, loop.progress)

    def _claim_folder(self, loop: Loop) -> None:
        with self.ranks.together():
            if self.ranks.is_main:
                self.folder.claim()
                self.console.copy_to(self.folder.log)
                self.folder.history.set_aside_after(loop.progress.steps)
                record_settings(self.folder, self.experiment, self.settings)

    def _export(self, loop: Loop) -> None:
        weights, inputs = loop.engine.state.gather_weights(), self.inputs
        with self.ranks.together():
            if self.ranks.is_main:
                export_model(self.folder.model, inputs.model_class, inputs.config, weights, inputs.tokenizer)
                self.folder.mark_finished(loop.state())
        log.info("Finished at step %d. The model is in %s", loop.progress.steps, self.folder.model)

    def _result(self, state: RunState, finished: bool) -> Result:
        step, tokens = state.progress.steps, state.progress.tokens
        return Result(output=self.folder.path, finished=finished, step=step, tokens=tokens, eval_loss=state.eval_loss)


def _report_jump(planned: float, schedule: Callable[[Progress], float], progress: Progress) -> None:
    if not math.isclose(planned, now := schedule(progress), rel_tol=1e-6):
        log.warning(
            "The learning rate jumps from %.3g to %.3g, because the run's length or its schedule changed", planned, now
        )
