"""Replaced-token detection: a small generator fills the masks, and the model tells which tokens it changed."""

import copy
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from pretrain.models.batch import Example, PackedBatch, Targets
from pretrain.models.building import ModelSource, load_model
from pretrain.models.exporting import take_extra, write_model
from pretrain.models.packed import PackedModel
from pretrain.objectives.base import Objective, Prediction, unfit_model
from pretrain.objectives.texts.windows import Text

_DRAW_LEVELS = 1 << 24
_SHARED_FIELDS = ("vocab_size", "max_position_embeddings", "hidden_dropout_prob", "attention_probs_dropout_prob")
_WORDS = "electra.embeddings.word_embeddings.weight"

log = logging.getLogger(__name__)


class ReplacedTokenDetection(Objective):
    terms = ("mlm", "rtd")
    carried = ("draws",)
    default_model = "electra-tiny"
    needs_mask_token = True
    length_change = 0
    _is_allowed: torch.Tensor | None = None

    @property
    def weights(self) -> Sequence[float]:
        return [1.0, self.config.rtd_weight]

    @classmethod
    def model_class(cls, config: transformers.PreTrainedConfig) -> type:
        if config.model_type != "electra" or config.is_decoder or not config.tie_word_embeddings:
            raise unfit_model(config, "an ELECTRA with tied embeddings", "electra-base")
        return transformers.ElectraForPreTraining

    def extra_modules(self, model: transformers.PreTrainedModel, source: str | None) -> Mapping[str, torch.nn.Module]:
        generator = self._stored_generator(model, source) or transformers.ElectraForMaskedLM(
            self._narrowed(model.config)
        )
        own, theirs = model.get_input_embeddings(), generator.get_input_embeddings()
        if not self.config.disentangled:
            theirs.weight = generator.get_output_embeddings().weight = own.weight
            return {"generator": generator}

        # DeBERTa-v3's: the model adds a difference of its own to the generator's embeddings, but never moves those.
        def add_shared(_module: torch.nn.Module, inputs: tuple[torch.Tensor], difference: torch.Tensor) -> torch.Tensor:
            return difference + theirs(*inputs).detach()

        with torch.no_grad():
            if not (source and Path(source, "generator").is_dir()):
                theirs.weight.copy_(own.weight)
            own.weight.sub_(theirs.weight)
        own.register_forward_hook(add_shared)
        return {"generator": generator}

    def bind(self, model: PackedModel) -> None:
        self._generator = PackedModel(model.extra("generator"), self.vocabulary, model.kernel, model.device)

    def export_extras(self, folder: Path, weights: dict[str, torch.Tensor], tokenizer: object) -> None:
        generator = take_extra(weights, "generator")
        if self.config.disentangled:
            weights[_WORDS] = weights[_WORDS] + generator[_WORDS]
        generator.setdefault(_WORDS, weights[_WORDS])
        stock = self._generator.stock
        write_model(folder / "generator", type(stock), self._generator_config, generator, tokenizer)

    def corrupt(self, text: Text, rng: np.random.Generator) -> Example:
        input_ids, masked = self.mask(text, rng)
        # The generator's samples follow from these draws, and so from the example, not from the rank.
        sampling = Targets(masked.positions, rng.integers(_DRAW_LEVELS, size=len(masked.positions)))
        targets = {"mlm": masked, "rtd": Targets(np.arange(len(text.ids)), text.ids), "draws": sampling}
        return Example(input_ids, targets, text.second_segment)

    def filler(self) -> Example:
        return Example(super().filler().input_ids, {"draws": Targets(*np.empty((2, 0), np.int64))})

    def predict(self, model: PackedModel, batch: PackedBatch) -> Mapping[str, Prediction]:
        masked, every = batch.targets["mlm"].positions, batch.targets["rtd"]
        guesses = self._generator(batch, masked).logits.squeeze(0)
        filled = batch.input_ids.index_copy(0, masked, self._sample(guesses.detach(), batch.targets["draws"].labels))
        scores = model(dataclasses.replace(batch, input_ids=filled), every.positions).logits.flatten()
        # Cross-entropy on (0, score) is the binary loss on the score.
        two_classes = torch.stack([torch.zeros_like(scores), scores], dim=1)
        return {"mlm": guesses, "rtd": (two_classes, (filled[every.positions] != every.labels).long())}

    def _sample(self, logits: torch.Tensor, rng: torch.Tensor) -> torch.Tensor:
        if self._is_allowed is None:
            is_ordinary = np.pad(~self.vocabulary.is_special, (0, logits.shape[-1] - self.vocabulary.size))
            self._is_allowed = torch.from_numpy(is_ordinary).to(logits.device, non_blocking=True)
        cumulative = logits.float().masked_fill(~self._is_allowed, -torch.inf).softmax(-1).cumsum(-1)
        shares = (rng[:, None] + 1) / _DRAW_LEVELS * cumulative[:, -1:]
        return torch.searchsorted(cumulative, shares).squeeze(1).clamp(max=self.vocabulary.size - 1)

    def _narrowed(self, config: transformers.PreTrainedConfig) -> transformers.PreTrainedConfig:
        narrow, heads = copy.deepcopy(config), max(1, round(config.num_attention_heads * self.config.generator_size))
        narrow.num_attention_heads = heads
        narrow.hidden_size = config.hidden_size * heads // config.num_attention_heads
        narrow.intermediate_size = config.intermediate_size * heads // config.num_attention_heads
        self._generator_config = copy.deepcopy(narrow)
        return narrow

    def _stored_generator(self, model: transformers.PreTrainedModel, source: str | None) -> Any:
        if not source:
            return None
        if not Path(source, "generator").is_dir():
            log.warning("%s has no generator/, so the generator starts at random", source)
            return None
        stored = ModelSource.find(f"{source}/generator")
        sizes = {name: getattr(model.config, name) for name in _SHARED_FIELDS}
        self._generator_config = stored.config(sizes, None)
        return load_model(transformers.ElectraForMaskedLM, self._generator_config, stored.name, 0, stored.fields)
