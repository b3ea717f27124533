"""A frozen model that runs packed beside the one that trains. The engine, and so the checkpoints, do not know it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import transformers

from pretrain.errors import UserError
from pretrain.models.building import ModelSource, build_model, load_model
from pretrain.models.packed import PackedModel
from pretrain.models.substitution import substituted
from pretrain.tokenization.tokenizer import Vocabulary


@dataclass(frozen=True)
class TeacherSource:
    source: ModelSource
    model_class: type
    config: transformers.PreTrainedConfig
    """It ends with the last layer that is needed."""

    def without_storage(self) -> transformers.PreTrainedModel:
        with torch.device("meta"), torch.random.fork_rng([]):
            return build_model(self.model_class, self.config, seed=0)

    def load(self) -> transformers.PreTrainedModel:
        with naming_teacher():
            return load_model(self.model_class, self.config, self.source.name, 0, self.source.fields, needs_head=True)


class Teacher(PackedModel):
    def __init__(self, source: TeacherSource, student: PackedModel, vocabulary: Vocabulary) -> None:
        stock = source.without_storage() if student.stock.device.type == "meta" else source.load()
        super().__init__(stock.requires_grad_(False), vocabulary, student.kernel, student.device, student.optimized)
        self.eval()
        self._placement: tuple[torch.device, torch.dtype] | None = None

    @contextmanager
    def computing_like(self, output: torch.Tensor) -> Iterator[None]:
        """Without gradients, on the device and in the precision of one of the student's outputs."""
        device, dtype = output.device, output.dtype
        if output.is_meta:  # memory is being measured, and that counts these weights too
            on_meta = substituted(
                self, lambda p: output.new_empty(p.shape), lambda b: output.new_empty(b.shape, dtype=b.dtype)
            )
            with torch.no_grad(), on_meta:
                yield
            return
        if self._placement != (device, dtype):
            for parameter in self.parameters():  # buffers, such as rotary frequencies, keep their precision
                parameter.data = parameter.data.to(device, dtype)
            self.to(device)
            self._placement = device, dtype
        with torch.no_grad():
            yield


@contextmanager
def naming_teacher() -> Iterator[None]:
    """The code that finds and loads a model speaks of `model.name`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"teacher.name: {error.problem.removeprefix('model.name: ')}", error.remedy) from error
