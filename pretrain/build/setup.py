"""Checking and reading all that a run needs, quick things first. Nothing here writes to the output."""

import logging
from collections.abc import Set
from typing import Any

from pretrain.build.identity import check_identity, identify
from pretrain.build.inputs import Data, Inputs
from pretrain.build.intervals import Intervals
from pretrain.build.packing import pack
from pretrain.build.starting_point import StartingPoint
from pretrain.checkpoints.format import DamagedCheckpoint
from pretrain.compress.compressor import Compressor
from pretrain.config.experiment import Experiment
from pretrain.config.validation import validate
from pretrain.distributed import Ranks
from pretrain.engine.json_merge import gives_batch_per_rank
from pretrain.engine.model_transform import ModelTransform
from pretrain.engine.schedules import Schedule, make_schedule
from pretrain.engine.settings import EngineSettings
from pretrain.errors import UserError
from pretrain.models.building import check_length, recompute_layers
from pretrain.models.exporting import untrained_tensors
from pretrain.models.optimized.compiling import check_compiling, compile_layers
from pretrain.runs.folder import RunFolder
from pretrain.runs.mount_checks import check_cache_mount
from pretrain.runs.settings import shared_settings, unchanged_sources
from pretrain.storage.shipped import installation

log = logging.getLogger(__name__)


class Setup:
    def __init__(self, experiment: Experiment, ranks: Ranks, folder: RunFolder) -> None:
        self.experiment, self.ranks, self.folder = experiment, ranks, folder
        ranks.require_same(installation(), "Install the same code and packages on every host.")
        has_own_batch = bool(experiment.batch.sequences or experiment.batch.tokens)
        with ranks.together():
            self.settings = EngineSettings.resolve(experiment, ranks)
            validate(experiment)  # again, with the JSON's values
            make_schedule(experiment, self.settings.json_file, Intervals.of(experiment, 1).length, 1)
            if experiment.model.compile:
                stage, recomputes = self.settings.stage, self.settings.activation_checkpointing
                check_compiling(ranks.device, stage, recomputes, bool(experiment.compress.width))
        self._batch_follows_ranks = not has_own_batch and gives_batch_per_rank(self.settings.json_file)
        ranks.require_same(shared_settings(experiment, self.settings), "Give every host the same files and flags.")
        with ranks.together():
            if ranks.is_main:
                folder.inspect()
            finished = folder.finished_state() if ranks.is_main else None
            unchanged = unchanged_sources(folder, experiment) if ranks.is_main else set()
        folder.check_mount(ranks)
        folder.check_shared(ranks)
        check_cache_mount(experiment.data.cache, ranks)
        self.finished, unchanged = ranks.gather((finished, unchanged))[0]
        self.origin = origin = self._find_origin(unchanged)
        with ranks.together():
            self._refuse_half_a_model()
            self.inputs = Inputs(experiment, origin.model_name, origin.folder, unchanged=origin.unchanged)
            self._identify(None)
            self.wrapper = self._choose_wrapper()
            counts_classes = self.inputs.objective.needs_column == "label"  # which the model's size depends on
            if not counts_classes:
                self._make_model()
        with ranks.together():
            self.data = self.inputs.read_data(ranks.rank, ranks.size)
            self.identity = self._identify(self.data)
            if counts_classes:
                self._make_model()
        facts = {name: value for section in self.identity.values() for name, value in section.items()}
        facts["the number of held-out examples"] = len(self.data.eval_examples or ())
        ranks.require_same(facts, "Give every host the same data, tokenizer and model.")
        self.intervals = Intervals.of(experiment, self.data.order)
        schedule = make_schedule(experiment, self.settings.json_file, self.intervals.length, 1)
        if isinstance(schedule, Schedule) and (oddity := schedule.oddity()):
            log.warning("%s", oddity)
        if plan := self.wrapper.plan(self.intervals.expected_steps(experiment.batch, self.data.mean_length)):
            log.info("%s", plan)
        if origin.model_name != str(origin.folder):
            experiment.model.name = experiment.model.name or origin.model_name

    def _find_origin(self, unchanged: Set[str]) -> StartingPoint:
        experiment, ranks = self.experiment, self.ranks
        try:
            if checkpoint := self.folder.history.newest_intact(ranks):
                return StartingPoint.of_own_past(
                    experiment, ranks, checkpoint.path, checkpoint.state, checkpoint, unchanged
                )
        except DamagedCheckpoint as error:
            if not self.finished:
                raise
            log.warning("%s", error.problem)
        if self.finished:
            with ranks.together():
                model = self.folder.finished_model()
            return StartingPoint.of_own_past(experiment, ranks, model, self.finished, None, unchanged)
        return StartingPoint.of_new_run(experiment, ranks)

    def _refuse_half_a_model(self) -> None:
        """A compressing run's wide weights mean nothing without its compactors and its place in the mask schedule."""
        checkpoint = self.origin.checkpoint
        if checkpoint and checkpoint.state.is_compressing and self.origin.purpose not in ("resume", "everything"):
            raise UserError(
                f"{checkpoint.name} is of a compressing run: it holds wide weights with their compactors.",
                "Name it in model.name for the narrow model, or branch the run with start.restore: everything.",
            )

    @property
    def _is_only_narrow_model_left(self) -> bool:
        """Such a run has finished and cannot go on. Its config no longer describes what was trained."""
        return bool(self.origin.state and self.origin.state.is_compressing and not self.origin.checkpoint)

    def _choose_wrapper(self) -> ModelTransform:
        experiment = self.experiment
        if not experiment.compress.width or self._is_only_narrow_model_left:
            return ModelTransform()
        compressor = Compressor(experiment.compress, self.inputs.config, experiment.optimizer.lr or 0.0, self.ranks)
        if experiment.steps:
            compressor.plan(experiment.steps)  # any other length is known in steps once the data has been read
        if not self.inputs.source.is_trained and not self.origin.state:
            log.warning(
                "compress.width is set, but %s has random weights: nothing is inherited", self.origin.model_name
            )
        return compressor

    def _identify(self, data: Data | None) -> dict[str, Any]:
        experiment, origin = self.experiment, self.origin
        identity = identify(experiment, self.inputs, data)
        if origin.state:
            name = origin.checkpoint.name if origin.checkpoint else self.folder.location
            comparable = {**identity, "model": {}} if self._is_only_narrow_model_left else identity
            check_identity(origin.state.identity, comparable, str(origin.purpose), name)
            before = origin.state.identity.get("batch", identity["batch"])["sequences"]
            if origin.purpose == "resume" and self._batch_follows_ranks and before != experiment.batch.sequences:
                raise UserError(
                    f"On {self.ranks.size} ranks {self.settings.json_file.name} gives a batch of "
                    f"{experiment.batch.sequences} sequences, but this run's was {before}.",
                    f'Set batch.sequences: {before}, and write "auto" for gradient_accumulation_steps.',
                )
        return identity

    def _make_model(self) -> None:
        stock, self.weights_origin = self.origin.make_model(self.inputs, self.experiment)
        check_length(stock, self.experiment.data.max_length)  # now with the real padding id
        self.untrained = untrained_tensors(stock)
        self.wrapper.wrap(stock)
        settings, attention = self.settings, self.experiment.model.attention
        self.model = pack(stock, self.inputs.objective, attention, self.ranks.device, settings.dtype)
        if settings.activation_checkpointing:
            recompute_layers(stock)
        if self.experiment.model.compile and not compile_layers(self.model):
            log.warning("model.compile is set, but %s has no layers that could be compiled", stock.config.model_type)
