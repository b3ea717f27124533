"""Running a stock model on a packed row, with its heads on the labelled positions only."""

import inspect
import logging
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import transformers

from pretrain.data.tokenizer import Vocabulary
from pretrain.errors import UserError, brief
from pretrain.models.attention import IMPLEMENTATION, KERNELS
from pretrain.models.batch import Example, PackedBatch
from pretrain.models.building import first_position
from pretrain.models.dropout import replace_dropout

log = logging.getLogger(__name__)


class PackedModel(torch.nn.Module):
    """Hooks hand the model's own heads just the hidden states that have labels, so no family needs code here."""

    def __init__(self, stock: transformers.PreTrainedModel, vocabulary: Vocabulary, kernel: str) -> None:
        super().__init__()
        self.stock = stock
        self.kernel = kernel
        self._first_position = first_position(stock)
        self._pad_id = vocabulary.pad_id
        self._has_segments = (
            "token_type_ids" in inspect.signature(stock.forward).parameters
            and getattr(stock.config, "type_vocab_size", 0) > 1
        )
        self.is_packed = False
        replace_dropout(stock)
        self._probe(vocabulary)

    def forward(self, batch: PackedBatch, positions: torch.Tensor) -> Any:
        """The stock model's output, in which per-token logits are [1, len(positions), ...]."""
        inputs = {"input_ids": batch.input_ids} | ({"token_type_ids": batch.segment_ids} if self._has_segments else {})
        encoder = self.stock.base_model
        with ExitStack() as hooks:
            if self.is_packed:
                inputs["position_ids"] = batch.position_ids + self._first_position
                arguments: dict[str, Any] = {name: tensor[None] for name, tensor in inputs.items()}
                arguments |= {"packed_boundaries": batch.boundaries, "packed_kernel": KERNELS[self.kernel]}
                if getattr(encoder, "pooler", None) is not None:
                    starts = batch.boundaries.offsets[:-1]
                    hooks.enter_context(encoder.pooler.register_forward_pre_hook(lambda _, x: x[0][0, starts, None]))
            else:
                arguments, places = self._padded(batch, inputs)
                positions = places[positions]

            def keep_labelled(_module: torch.nn.Module, _inputs: Any, output: Any) -> None:
                output["last_hidden_state"] = output["last_hidden_state"].flatten(0, 1).index_select(0, positions)[None]

            hooks.enter_context(encoder.register_forward_hook(keep_labelled))
            return self.stock(**arguments, return_dict=True)

    def _padded(self, batch: PackedBatch, inputs: dict[str, torch.Tensor]) -> tuple[dict[str, Any], torch.Tensor]:
        """The inputs as padded rows, and each token's place in them."""
        rows, width = len(batch.boundaries.lengths), batch.boundaries.longest
        places = ((batch.position_ids == 0).cumsum(0) - 1) * width + batch.position_ids
        padded = {}
        for name, tensor in (inputs | {"attention_mask": torch.ones_like(batch.input_ids)}).items():
            blank = tensor.new_full((rows * width,), self._pad_id if name == "input_ids" else 0)
            padded[name] = blank.index_copy(0, places, tensor).view(rows, width)
        return padded, places

    @torch.no_grad()
    def _probe(self, vocabulary: Vocabulary) -> None:
        """Pack only if that gives what each sequence gives alone: some families ignore the attention function."""
        ordinary = np.flatnonzero(~vocabulary.is_special)
        draws = np.random.default_rng(0)
        longest = min(9, getattr(self.stock.config, "max_position_embeddings", 9) - self._first_position)
        examples = [Example(draws.choice(ordinary, length)) for length in (longest, 3, 2)]
        batch = PackedBatch.of(examples, terms=())
        chosen_kernel, own_attention = self.kernel, self.stock.config._attn_implementation
        self.kernel = "plain"
        self.stock.eval()
        try:
            alone = [self.stock(input_ids=torch.from_numpy(e.input_ids)[None], return_dict=True) for e in examples]
        except (RuntimeError, ValueError, IndexError) as error:
            raise UserError(f"The model does not run: {brief(error)}", "Mend the config or model.overrides.") from error
        for self.is_packed in (True, False):
            self.stock.config._attn_implementation = IMPLEMENTATION if self.is_packed else own_attention
            if self._reproduces(alone, batch):
                break
        else:
            raise UserError(
                f"model.name: {self.stock.config.model_type} gives other results in a batch than alone.",
                "Choose another family.",
            )
        self.kernel = chosen_kernel
        self.stock.train()

    def _reproduces(self, alone: list[Any], batch: PackedBatch) -> bool:
        try:
            together = self(batch, torch.arange(len(batch.input_ids)))
        except (RuntimeError, ValueError, IndexError, TypeError, KeyError) as error:
            log.debug("The probe failed: %s", brief(error))
            return False
        for name in (name for name in together if name.endswith("logits")):
            expected = torch.cat([output[name].flatten(0, -2) for output in alone])
            found = together[name].flatten(0, -2)
            if found.shape != expected.shape or not (found - expected).norm() <= 1e-4 * expected.norm():
                return False
        return True
