"""Checking and reading all that a run needs, quick things first. Nothing here writes to the output."""

from typing import Any

from pretrain.config import Experiment
from pretrain.distributed import Ranks
from pretrain.engine.schedules import make_schedule
from pretrain.engine.settings import EngineSettings
from pretrain.errors import UserError
from pretrain.models.kernel_choice import choose_kernel
from pretrain.models.packed import PackedModel
from pretrain.training.identity import check_identity, identify
from pretrain.training.inputs import Data, Inputs
from pretrain.training.origin import Origin
from pretrain.training.run_folder import RunFolder
from pretrain.training.timetable import Timetable
from pretrain.training.validation import validate


class Setup:
    def __init__(self, experiment: Experiment, ranks: Ranks, folder: RunFolder) -> None:
        self.experiment, self.ranks, self.folder = experiment, ranks, folder
        with ranks.together():
            if ranks.is_main:
                folder.inspect()
            self.settings = EngineSettings.resolve(experiment, ranks)
            validate(experiment)  # again, with the JSON's values
            make_schedule(experiment, self.settings.json_file, Timetable.of(experiment, 1).length, 1)
        self.finished = ranks.gather(folder.finished_state() if ranks.is_main else None)[0]
        self.origin = origin = self._find_origin()
        with ranks.together():
            self.inputs = Inputs(experiment, origin.model_name, origin.folder)
            self._identify(None)
            self.model, self.weights_origin = self._make_model()
        with ranks.together():
            self.data = self.inputs.read_data(ranks.rank, ranks.size)
            self.identity = self._identify(self.data)
        self.timetable = Timetable.of(experiment, len(self.data.train_examples))
        if origin.model_name != str(origin.folder):
            experiment.model.name = experiment.model.name or origin.model_name

    def _find_origin(self) -> Origin:
        if checkpoint := self.folder.history.newest_intact(self.ranks):
            return Origin.of_run(self.experiment, "resume", checkpoint.path, checkpoint.state, checkpoint)
        if self.finished:
            return Origin.of_run(self.experiment, "resume", self.folder.model, self.finished, None)
        return Origin.of_new_run(self.experiment, self.ranks)

    def _identify(self, data: Data | None) -> dict[str, Any]:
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
